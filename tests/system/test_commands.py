"""The `pawl` command and its processes, with a tiny model."""

import platform
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

import httpx2
import openai
import psutil
import pytest
from peft import PeftModel

from _pawl_core.config import load_config
from _pawl_core.http import listen
from _pawl_store import Store
from pawl_cli._supervision.supervisor import free_port
from tests.support import tiny
from tests.support.gateway import write_config
from tests.support.processes import all_gone, descendants, pawl, started
from tests.support.scripted import MODEL, Say, ScriptedEngine, call
from tests.support.serving import eventually, running


@pytest.fixture
def engine():
    scripted = ScriptedEngine()
    with running(scripted.app) as url:
        scripted.settings = {"engine": {"model": MODEL, "urls": [url]}}
        yield scripted


@pytest.mark.slow
def test_up_learns_on_its_schedule_swaps_under_traffic_and_stops_on_ctrl_c(tiny_model, tmp_path):
    settings = {"engine": {"model": str(tiny_model)}, "learner": {"schedule": "1s", "promote": "always"}}
    (tmp_path / "calendar.py").write_text("raise SystemExit('A file of the team was taken for a library.')")
    with started("up", tmp_path, settings) as client:
        assert client.admin("/agents/support/status")["model"]["format"] == "readable"
        for seed in range(4):
            client.rate(client.ask(seed=seed, max_tokens=8).id, "up")
        eventually(lambda: client.record(client.ask(max_tokens=8).id)["version"] != "base", 120)

        # The logged logprobs are those of the version named, as plain PEFT loads it.
        (step,) = client.record(client.ask(max_tokens=8, temperature=0.6, stream=True).id)["steps"]
        adapter = tmp_path / "data/adapters" / client.admin(f"/agents/support/versions/{step['version']}")["adapter"]
        base = tiny.load(tiny_model)[0]
        unadapted = tiny.logprobs_of(base, step["prompt_token_ids"], step["token_ids"])
        adapted = tiny.logprobs_of(
            PeftModel.from_pretrained(base, adapter), step["prompt_token_ids"], step["token_ids"]
        )
        assert step["logprobs"] == pytest.approx(adapted, abs=1e-3)  # R6
        assert step["logprobs"] != pytest.approx(unadapted, abs=1e-2)

        # The snippet that it printed works as pasted.
        output = (tmp_path / "output").read_text()
        snippet = output[output.index("from openai") : output.index("The learner's schedule")]
        subprocess.run([sys.executable, "-c", snippet], check=True, capture_output=True)

        children = descendants(client.process)
        assert len(children) == 4
        client.process.send_signal(signal.SIGINT)
        assert client.process.wait(60) == 0
        assert all_gone(children)
    assert "Traceback" not in (tmp_path / "output").read_text()


def test_killing_up_leaves_no_process_behind(engine, tmp_path):
    with started("up", tmp_path, engine.settings) as client:
        assert "the learner could not read its format" in client.admin("/agents/support/status")["model"]["summary"]
        children = descendants(client.process)
        client.process.kill()
        eventually(lambda: all_gone(children), 60)


def test_what_was_acknowledged_survives_kill_9(engine, tmp_path):
    with started("serve", tmp_path, engine.settings) as client:
        reply = client.ask()
        client.rate(reply.id, "up")
        client.process.kill()
    with started("serve", tmp_path, engine.settings) as client:
        assert client.record(reply.id)["feedback"][0]["rating"] == "up"


def test_a_tool_that_ran_before_kill_9_is_not_run_again_by_a_retry(engine, tmp_path, toolbox_url, tool_calls):
    settings = engine.settings | {"agents": {"support": {"mcp_servers": ["toolbox"]}}}
    servers, key = {"toolbox": {"url": toolbox_url}}, {"Idempotency-Key": "order-1"}
    engine.will(call("lookup", order="A-1"), Say("Shipped.", gate=threading.Event()), call("lookup", order="A-1"))
    with started("serve", tmp_path, settings, servers) as client, ThreadPoolExecutor(1) as pool:
        pool.submit(client.post_chat, key)
        eventually(lambda: len(engine.requests) == 2)
        client.process.kill()
    with started("serve", tmp_path, settings, servers) as client:
        assert (client.post_chat(key).status_code, tool_calls) == (409, ["A-1"])


def test_f4_sigterm_finishes_and_logs_the_replies_under_way(engine, tmp_path):
    gate = threading.Event()
    engine.will(*[Say("Slow reply", gate=gate)] * 8)
    with started("serve", tmp_path, engine.settings) as client, ThreadPoolExecutor(8) as pool:
        replies = [pool.submit(client.ask, stream=bool(number % 2)) for number in range(8)]
        eventually(lambda: len(engine.requests) == 8)
        client.process.terminate()
        gate.set()
    with started("serve", tmp_path, engine.settings) as client:
        assert [client.record(reply.result().id)["status"] for reply in replies] == ["completed"] * 8


def test_simulate_rates_each_row_by_its_label(engine, tmp_path):
    (tmp_path / "t.csv").write_text("text,desk\none,cards\ntwo,fraud\nthree,Cards\n")
    engine.will(*[call("route_ticket", desk="cards"), "Sent."] * 3)
    with started("serve", tmp_path, engine.settings) as client:
        result = pawl("simulate", "t.csv", "--concurrency", 1, cwd=tmp_path)
        records = [client.record(each["id"]) for each in client.admin("/interactions")["data"]]
        unknown = pawl("simulate", "t.csv", "--agent", "nobody", cwd=tmp_path)
    assert "Rated 3 replies: 67% were right." in result.stdout
    ratings = {record["messages"][0]["content"]: record["feedback"][0]["rating"] for record in records}
    assert ratings == {"one": "up", "two": "down", "three": "up"}
    assert unknown.stderr == "Error: There is no agent 'nobody'. Agents: support.\n"
    assert pawl("simulate", "t.csv", cwd=tmp_path).stderr.startswith("Error: no gateway answers")


@pytest.mark.slow
@pytest.mark.long
def test_the_demo_goes_from_base_to_a_trained_version(tiny_model, tmp_path):
    write_config(tmp_path, {"engine": {"model": str(tiny_model)}})
    result = pawl("demo", "--rounds", 1, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "before (base)" in result.stdout
    assert "after (v1)" in result.stdout
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize("command", ["up", "serve", "engine"])
def test_a_port_that_is_taken_is_one_line(command, tmp_path):
    with listen("127.0.0.1", 0, "the test") as taken:
        port = {"port": taken.getsockname()[1]}
        write_config(tmp_path, {"gateway": port, "engine": port})
        result = pawl(command, cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.endswith(f"(address already in use); change {'engine' if command == 'engine' else 'gateway'}.port")


def test_a_model_that_is_not_found_stops_up_with_its_name(tmp_path):
    write_config(tmp_path, {"engine": {"model": "./no/such/model"}, "gateway": {"port": free_port()}})
    result = pawl("up", cwd=tmp_path)
    assert result.returncode == 1
    assert "Error: engine.model: cannot load './no/such/model'" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_faulty_environment_stops_up_before_anything_starts(tmp_path):
    agents = {"a": {"practice": {"environments": ["own"]}}}
    write_config(tmp_path, {"environments": {"own": {"file": "absent.py"}}, "agents": agents})
    assert pawl("up", cwd=tmp_path).stderr == f"Error: environments.own: {tmp_path}/absent.py: no such file\n"


def test_a_config_that_is_missing_is_one_line(tmp_path):
    assert pawl("learn", "--config", "x.toml", cwd=tmp_path).stderr == "Error: x.toml: No such file or directory\n"


def child_running(client, *words):
    for child in descendants(client.process):
        with suppress(psutil.Error):
            if set(words) <= set(child.cmdline()):
                return child
    return None


def answers(client):
    with suppress(httpx2.TransportError):
        return client.post_chat().status_code == 200


@pytest.mark.slow
def test_up_starts_a_dead_child_again_ever_more_slowly_and_the_learner_yields(engine, tmp_path):
    with started("up", tmp_path, engine.settings) as client:
        eventually(lambda: child_running(client, "learn").nice() >= 10)
        assert child_running(client, "serve").nice() == psutil.Process().nice()
        if platform.libc_ver()[0] == "glibc":
            assert "glibc.malloc." in child_running(client, "learn").environ()["GLIBC_TUNABLES"]
        for command in ("learn", "learn", "serve"):
            (victim := eventually(partial(child_running, client, command))).kill()
            eventually(partial(all_gone, [victim]))
        eventually(partial(answers, client))
        eventually(partial(child_running, client, "learn"))
    said = re.findall(
        r"The (\w+) stopped \(exit status -9\); it restarts in (\S+) s", (tmp_path / "output").read_text()
    )
    assert sorted(said) == [("gateway", "0.5"), ("learner", "0.5"), ("learner", "1")]


def test_workers_share_a_port_and_outlive_each_other(engine, tmp_path):
    settings = engine.settings | {"gateway": {"workers": 2}, "agents": {"support": {}}}
    with started("serve", tmp_path, settings) as client, closing(Store(load_config(tmp_path / "pawl.toml"))) as store:
        eventually(lambda: len(store.gateways.present()) == 2)
        reply = client.ask()
        for victim in descendants(client.process):
            victim.kill()
            eventually(partial(answers, client), 60)
        assert client.record(reply.id)["status"] == "completed"
        workers = descendants(client.process)
    assert client.process.returncode == 0
    assert all_gone(workers)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets one process set another's limits")
def test_a_full_disk_is_a_clear_error_with_no_false_acknowledgement_and_heals(engine, tmp_path):
    with started("serve", tmp_path, engine.settings | {"agents": {"support": {}}}) as client:
        gateway, reply = psutil.Process(client.process.pid), client.ask()
        limits = gateway.rlimit(psutil.RLIMIT_FSIZE)
        gateway.rlimit(psutil.RLIMIT_FSIZE, (1, limits[1]))
        with pytest.raises(openai.APIError, match="The store cannot be used"):
            client.ask(stream=True)
        for refused in (client.post_chat(), client.http.post("/v1/feedback", json={"id": reply.id, "rating": "up"})):
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            assert "disk of data_dir" in refused.json()["error"]["message"]
        eventually(lambda: client.http.get("/health").status_code == 503)

        gateway.rlimit(psutil.RLIMIT_FSIZE, limits)
        eventually(partial(answers, client))
        assert client.http.get("/health").status_code == 200
        assert client.record(reply.id)["feedback"] == []
        assert len(client.admin("/interactions")["data"]) == 2
