"""The files in clients/examples, run as a user would, against the starter agent."""

import os
import subprocess
import sys

import pytest

from _pawl_core.config.serving import GatewayConfig
from tests.clients.installed import ROOT, node_script, program
from tests.clients.recorded import KEYS, checked, ratings, recorded_gateway
from tests.support.scripted import call

EXAMPLES = sorted(path for path in (ROOT / "clients/examples").iterdir() if path.is_file())


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with recorded_gateway(tmp_path_factory.mktemp("starter"), {}) as pawl:
        yield pawl


@pytest.fixture
def pawl(shared, conforms):
    with checked(shared, conforms):
        yield shared


def command_for(example, folder):
    if example.suffix == ".mjs":
        return node_script(example, folder)
    if example.suffix == ".py":
        return [sys.executable, example]
    program("curl")
    program("jq")
    return [example]


@pytest.mark.parametrize(
    "example",
    [pytest.param(path, id=path.name, marks=[] if path.suffix == ".py" else pytest.mark.slow) for path in EXAMPLES],
)
def test_an_example_rates_its_reply_and_sends_no_trace(pawl, example, tmp_path):
    pawl.engine.will(call("route_ticket", desk="cards"), "It is with the cards desk.")
    # LangChain would send a trace here, and the Agents SDK would complain that it has no key to send one with.
    tracing = {"LANGSMITH_TRACING": "true", "LANGSMITH_ENDPOINT": pawl.url, "LANGSMITH_API_KEY": "none"}
    variables = {"PATH": os.environ["PATH"], "PAWL_URL": pawl.url, "PAWL_API_KEY": KEYS.client, **tracing}
    ran = subprocess.run(command_for(example, tmp_path), env=variables, capture_output=True, text=True, timeout=120)
    assert (ran.returncode, ran.stderr) == (0, "")

    (record,) = pawl.records()
    assert ran.stdout == f"It is with the cards desk.\nRated {record['id']}\n"
    assert [result["failed"] for result in record["steps"][0]["tool_results"]] == [False]
    assert ratings([record]) == [["up"]]
    assert [reply.path for reply in pawl.replies[1:]] == ["/v1/feedback"]
    assert f"http://{GatewayConfig().host}:{GatewayConfig().port}" in example.read_text()
