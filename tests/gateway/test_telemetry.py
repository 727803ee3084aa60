"""Metrics, JSON logs and traces."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from fastapi import FastAPI, Request
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from pawl_cli._supervision.supervisor import free_port
from tests.support.gateway import publish
from tests.support.processes import started
from tests.support.scripted import MODEL, Fail, call
from tests.support.serving import eventually, running

ROOT = Path(__file__).parents[2]
TRACE, SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def scrape(pawl):
    families = text_string_to_metric_families(pawl.http.get("/metrics").raise_for_status().text)
    samples = [sample for family in families for sample in family.samples]
    return {" ".join([each.name, *map(each.labels.get, sorted(each.labels))]): each.value for each in samples}


def test_metrics_count_what_was_served_and_what_the_learner_did(start, engine, store_url):
    pawl = start(store={"url": store_url})
    engine.will(call("lookup", order="7"), call("invented"), "Done.", Fail(400, "No."))
    reply = pawl.ask()
    pawl.post_chat()
    pawl.post_chat(model="nobody")
    pawl.rate(reply.id, "down")
    pawl.ended(publish(pawl.store))
    expected = {
        "pawl_interactions_total support completed": 1,
        "pawl_interactions_total support failed": 1,
        "pawl_interaction_seconds_count support": 1,
        "pawl_tokens_total support completion": reply.usage.completion_tokens,
        "pawl_tool_calls_total support ok lookup": 1,
        "pawl_tool_calls_total support failed unknown": 1,
        "pawl_http_responses_total chat 404": 1,
        "pawl_feedback_total down": 1,
        "pawl_backlog support": 1,
        "pawl_learners support": 0,
        "pawl_runs_total support done": 1,
        "pawl_traffic_share support live v1": 1,
        "pawl_last_feedback_timestamp_seconds support": pawl.record(reply.id)["feedback"][0]["created"],
        "pawl_last_feedback_timestamp_seconds plain": 0,
        "pawl_mcp_server_up toolbox": 1,
        "pawl_store_up": 1,
    }
    found = scrape(pawl)
    assert {name: found.get(name) for name in expected} == expected

    offered = set(re.findall(r"# TYPE (\w+)", pawl.http.get("/metrics").text))
    assert set(re.findall(r"pawl_\w+", (ROOT / "deploy/alerts.yml").read_text())) <= offered
    assert set(re.findall(r"`(pawl_\w+)`", (ROOT / "docs/monitoring.md").read_text())) == offered


def test_metrics_need_an_operators_key(start, monkeypatch):
    monkeypatch.setenv("PAWL_API_KEY", "client")
    monkeypatch.setenv("PAWL_ADMIN_KEY", "admin")
    http = start().http
    statuses = [
        http.get("/metrics", headers={"authorization": f"Bearer {k}"}).status_code for k in ("x", "client", "admin")
    ]
    assert statuses == [401, 403, 200]


def test_the_example_alerts_fire_when_they_should():
    if not shutil.which("promtool"):
        pytest.skip("promtool is not installed; `.ci/run` installs it")
    result = subprocess.run(
        ["promtool", "test", "rules", "alerts_test.yml"], cwd=Path(__file__).parent, capture_output=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
def test_workers_report_one_sum_and_log_json_without_users_words(engine, tmp_path):
    settings = {
        "engine": {"model": MODEL, "urls": [engine.url]},
        "gateway": {"workers": 2},
        "telemetry": {"log_format": "json"},
        "agents": {"support": {}},
    }
    with started("serve", tmp_path, settings) as pawl:
        ids = [pawl.post_chat({"connection": "close"}, user="u-private").json()["id"] for _ in range(20)]
        assert [scrape(pawl)["pawl_interactions_total support completed"] for _ in range(3)] == [20] * 3
    log = (tmp_path / "output").read_text()
    lines = [line for line in map(json.loads, log.splitlines()) if line["message"] == "interaction"]
    assert [line["interaction"] for line in lines] == ids
    assert (
        lines[0].items() >= {"level": "info", "process": "gateway", "agent": "support", "status": "completed"}.items()
    )
    assert not re.search("u-private|Hi|Done", log)


@pytest.fixture
def collector():
    """An OTLP receiver. `spans` has each one, with its attributes as a dict."""
    app = FastAPI()
    app.spans = []

    @app.post("/v1/traces")
    async def receive(request: Request):
        for resource in ExportTraceServiceRequest.FromString(await request.body()).resource_spans:
            for span in resource.scope_spans[0].spans:
                values = {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}
                app.spans.append((span, values))

    with running(app) as url:
        app.url = f"{url}/v1/traces"
        yield app


def test_a_trace_has_the_agent_its_steps_and_its_tools_and_no_content(start, engine, collector):
    pawl = start(telemetry={"traces_url": collector.url})
    engine.will(call("lookup", order="private"), "A private answer.")
    reply = pawl.ask("A private question", extra_headers={"traceparent": f"00-{TRACE}-{SPAN}-01"})
    start()  # A gateway that stops sends what it has.
    (agent, about), *inside = collector.spans
    assert [span.name for span, _ in collector.spans] == [
        *("invoke_agent support", f"chat {MODEL}", "execute_tool lookup", f"chat {MODEL}")
    ]
    assert (agent.trace_id.hex(), agent.parent_span_id.hex(), about["gen_ai.response.id"]) == (TRACE, SPAN, reply.id)
    assert {span.parent_span_id for span, _ in inside} == {agent.span_id}
    times = [time for span, _ in inside for time in (span.start_time_unix_nano, span.end_time_unix_nano)]
    times = [agent.start_time_unix_nano, *times, agent.end_time_unix_nano]
    assert sorted(times) == times
    assert sum(values.get("gen_ai.usage.output_tokens", 0) for _, values in inside) == reply.usage.completion_tokens
    assert "private" not in str(collector.spans)


def test_content_is_traced_on_request_unless_the_client_opted_out(start, collector):
    pawl = start(telemetry={"traces_url": collector.url, "trace_content": True})
    pawl.ask("Shared")
    pawl.ask("Withheld", store=False)
    start()
    (_, _), (_, step), *withheld = collector.spans
    assert json.loads(step["gen_ai.input.messages"])[-1] == {
        "role": "user",
        "parts": [{"type": "text", "content": "Shared"}],
    }
    assert len(withheld) == 2
    assert "Withheld" not in str(withheld)


def test_a_collector_that_is_down_costs_no_request(start):
    pawl = start(telemetry={"traces_url": f"http://127.0.0.1:{free_port()}/v1/traces"})
    assert eventually(lambda: pawl.record(pawl.ask().id))["status"] == "completed"
