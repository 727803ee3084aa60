import csv
import json
from contextlib import ExitStack, closing

import pytest
from click.testing import CliRunner

from _pawl_core.config import load_config
from _pawl_store import Store
from pawl_cli._main import main
from tests.support.gateway import write_config

SYSTEM = "Route every ticket."
DESK = {"type": "object", "properties": {"desk": {"enum": ["cards", "fraud"]}}, "required": ["desk"]}
ROUTE = {"type": "function", "function": {"name": "route_ticket", "parameters": DESK}}


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def routed(desk):
    call = {
        "id": "c1",
        "type": "function",
        "function": {"name": "route_ticket", "arguments": json.dumps({"desk": desk})},
    }
    return message("assistant", "", tool_calls=[call])


def ticket(text, desk, **more):
    result = message("tool", "queued", tool_call_id="c1")
    return {
        "messages": [message("user", text), routed(desk), result, message("assistant", "Sent.")],
        "tools": [ROUTE],
        **more,
    }


def chat(prompt, response="Hello there!", **more):
    return {"prompt": prompt, "response": response, **more}


class Site:
    """A folder with a config, and the command run in this process."""

    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        folder.mkdir()
        self.configure()

    def configure(self, agent=None, servers=None, **sections):
        agents = {"support": {"system": SYSTEM, "mcp_servers": [], **(agent or {})}}
        self.config = load_config(write_config(self.folder, {"agents": agents, **sections}, servers))
        self._store = None

    @property
    def store(self):
        self._store = self._store or self._stack.enter_context(closing(Store(self.config)))
        return self._store

    def run(self, *arguments):
        arguments = [*map(str, arguments), "--config", str(self.folder / "pawl.toml")]
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    def write(self, content):
        """A list is JSONL, and text or bytes are CSV."""
        if isinstance(content, list):
            lines = [each if isinstance(each, str) else json.dumps(each) for each in content]
            (path := self.folder / "in.jsonl").write_text("\n".join(lines))
        else:
            (path := self.folder / "in.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def import_(self, content, *options):
        """Imports it, and returns what is not zero or empty in the report."""
        path = self.write(content) if isinstance(content, list | str | bytes) else content
        result = self.run("import", path, "--json", *options)
        assert result.stdout, result.stderr
        report = json.loads(result.stdout)
        assert result.exit_code == bool(report["bad"])
        return {name: value for name, value in report.items() if value and name != "agent"}

    def export(self, kind):
        path = self.folder / f"{kind}.{'csv' if kind == 'csv' else 'jsonl'}"
        result = self.run("export", path, "--format", kind, "--force")
        assert result.exit_code == 0, result.output
        return path

    def exported(self, kind):
        with self.export(kind).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file) if kind == "csv" else map(json.loads, file))

    def interactions(self):
        return [self.store.interactions.get(each.id) for each in self.store.exports.entries("support")]

    def approvals(self):
        return [[each.approval for each in self.store.feedback.of(one.id)] for one in self.interactions()]


@pytest.fixture
def sites(tmp_path):
    with ExitStack() as stack:
        yield lambda name: Site(tmp_path / name, stack)


@pytest.fixture
def site(sites):
    return sites("first")
