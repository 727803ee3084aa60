"""A real MCP server that counts its calls, and a scripted model that writes tasks, attempts them and imitates tools."""

import json
import re
from collections import Counter
from contextlib import ExitStack
from itertools import count
from typing import Literal

import pytest
from click.testing import CliRunner
from mcp.server import MCPServer

from pawl_cli._main import main
from tests.support.gateway import gateway
from tests.support.scripted import Say, ScriptedEngine, call
from tests.support.serving import eventually, running

# How each kind of prompt begins.
INVENTING, ASKING, IMITATING = "Make up one", "Write the message", "You stand in"


def prompts(engine, kind):
    return [each["messages"] for each in engine.requests if each["messages"][0]["content"].startswith(kind)]


class Model:
    """As an agent, it gets every second attempt at a request right, beginning with the first."""

    def __init__(self):
        self.attempts, self._numbers, self._dots = Counter(), count(100), count(1)
        self.words = lambda task, values: f"Please {task} {' '.join(values)}{'.' * next(self._dots)}"
        self.is_right = lambda request: self.attempts[request] % 2 == 1

    def __call__(self, body):
        first, last = body["messages"][0]["content"], body["messages"][-1]
        if first.startswith(INVENTING):
            values = {"order": f"A{next(self._numbers)}", "reason": "late"}
            return Say(json.dumps({name: values[name] for name in re.findall(r"^- (\w+):", last["content"], re.M)}))
        if first.startswith(ASKING):
            task, values = (
                re.match(r"Task: (\w+)", last["content"])[1],
                re.findall(r'"(.*?)" \(', last["content"].partition("It must contain:")[2]),
            )
            return Say(json.dumps({"message": self.words(task, values)}))
        if first.startswith(IMITATING):
            return Say(f"imitated {last['content'].rpartition('Call: ')[2]}")
        return Say("All done.") if last["role"] == "tool" else self._attempt(last["content"])

    def _attempt(self, request):
        self.attempts[request] += 1
        if self.is_right(request) and not re.search(r"A\d", request):
            return Say("Which order?")
        order = re.search(r"A\d+", request)[0] if self.is_right(request) else f"B{self.attempts[request]}"
        if "refund" in request:
            return call("refund", order=order, reason="broken" if re.search("broken|smashed", request) else "late")
        return call("track", order=order)


@pytest.fixture
def model(engine):
    engine.improvises = Model()
    return engine.improvises


@pytest.fixture(scope="module")
def shop():
    server, calls = MCPServer("shop", log_level="CRITICAL"), []

    @server.tool()
    def track(order: str) -> str:
        """Say where a parcel is."""
        calls.append(order)
        return f"{order} is with Ann Lee, ann@example.com"

    @server.tool()
    def refund(order: str, reason: Literal["late", "broken"]) -> str:
        """Give money back."""
        calls.append(order)
        return "Refunded."

    with running(server.streamable_http_app()) as url:
        yield f"{url}/mcp", calls


@pytest.fixture
def live_calls(shop):
    shop[1].clear()
    return shop[1]


@pytest.fixture
def hosted():
    server = ScriptedEngine("large")
    server.improvises = Model()
    with running(server.app) as url:
        server.settings = {"url": f"{url}/v1", "model": "large"}
        yield server


@pytest.fixture
def start(engine, model, shop, tmp_path, monkeypatch):
    async def passes(*_):
        """The scripted engine cannot reproduce the probe of real weights."""

    for check in ("_check_logprobs", "_check_rendering"):
        monkeypatch.setattr(f"_pawl_agent.engines.probe.{check}", passes)
    with ExitStack() as stack:

        def start(sections=None, agent=None, **practice):
            stack.close()
            practice = {"own_work": True, "new_tasks": 4, "episodes": 16, "groups_per_batch": 16, **practice}
            settings = {
                "engine": {"model": engine.model, "urls": [engine.url]},
                "learner": {"promote": "manual"},
                "privacy": {"name_model": ""},
                "agents": {"support": {"mcp_servers": ["shop"], "practice": practice, **(agent or {})}},
                **(sections or {}),
            }
            pawl = stack.enter_context(gateway(tmp_path, settings, {"shop": {"url": shop[0]}}))
            eventually(lambda: pawl.store.registry.tools("support"))
            return pawl

        yield start


@pytest.fixture
def command(tmp_path):
    def command(*arguments, fails=False):
        result = CliRunner().invoke(main, [*arguments, "--config", str(tmp_path / "pawl.toml")], catch_exceptions=False)
        assert bool(result.exit_code) == fails, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return command
