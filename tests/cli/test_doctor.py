"""`pawl doctor` on faults that a sound engine cannot show. The engine contract has the rest."""

import pytest
from click.testing import CliRunner

from pawl_cli._main import main
from pawl_cli._supervision.supervisor import free_port
from tests.support.gateway import write_config
from tests.support.scripted import Fail, Say, ScriptedEngine, call
from tests.support.serving import running


@pytest.fixture
def doctor(tmp_path, tiny_model):
    def doctor(url, servers=None, **settings):
        settings |= {"engine": {"model": str(tiny_model), "urls": [url]}}
        settings["agents"] = {"a": {"mcp_servers": list(servers or {})}}
        result = CliRunner().invoke(main, ["doctor", "--config", str(write_config(tmp_path, settings, servers))])
        assert result.exit_code == 1
        failures = [line.removeprefix("  failed  ") for line in result.output.splitlines() if "  failed  " in line]
        return dict(failure.split(": ", 1) for failure in failures)

    return doctor


def test_each_part_that_is_down_is_reported_in_one_go(doctor):
    nowhere = f"127.0.0.1:{free_port()}"
    store = {"url": f"postgresql://pawl:hush@{nowhere}/pawl"}
    own = {"own": {"file": "absent.py"}, "sql": {}}
    failures = doctor(f"http://{nowhere}", {"dead": {"command": "no-such-program"}}, store=store, environments=own)
    assert list(failures) == ["store", "MCP server dead", "environment own", "engine"]
    assert failures["environment own"].endswith("absent.py: no such file")
    assert ["store.url" in failures["store"], "mcp.json" in failures["MCP server dead"]] == [True, True]
    assert "(connection refused)" in failures["engine"]
    assert "engine.urls" in failures["engine"]
    assert "hush" not in str(failures)


def test_another_model_names_the_setting_and_the_flag(doctor):
    with running(ScriptedEngine("other").app) as url:
        assert "Change engine.model, or vLLM's --model or --served-model-name" in doctor(url)["engine"]


@pytest.mark.parametrize("reply", [Fail(400, "tool choice is off."), Say(call("weather", city="Paris").raw)])
def test_a_server_without_a_tool_parser_lora_or_the_tokenizer_is_told_its_flags(doctor, tiny_model, reply):
    engine = ScriptedEngine(str(tiny_model), lora=False)
    engine.will("One.", "Two.", reply)
    with running(engine.app) as url:
        failures = doctor(url)
    assert "--enable-auto-tool-choice --tool-call-parser hermes" in failures["tool parser"]
    assert "--enable-lora" in failures["adapter loading"]
    assert "--chat-template" in failures["tokenizer"]


def test_l1_an_adapter_that_loads_and_does_nothing_is_caught(doctor, tiny_model):
    with running(ScriptedEngine(str(tiny_model)).app) as url:
        assert "answers as before" in doctor(url)["adapter loading"]
