import json
import re
from datetime import datetime
from pathlib import Path

import pytest

from _pawl_core import PawlError
from _pawl_core.config import load_config, load_mcp_servers, next_run

ROOT = Path(__file__).parents[2]


def load(folder, text):
    (folder / "pawl.toml").write_text(text)
    return load_config(folder / "pawl.toml")


def test_with_no_file_the_starter_agent_uses_the_bundled_desk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config(None)
    assert (list(config.agents), list(load_mcp_servers(config))) == (["support"], ["helpdesk"])
    assert (config.data_dir, config.url) == (str(tmp_path / "data"), "http://127.0.0.1:8400")


def test_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "tools.json").write_text(json.dumps({"mcpServers": {"a": {"command": "a", "type": "stdio"}}}))
    config = load(tmp_path, '\ufeffengine.model = "model"\nmcp.config = "tools.json"\nagents.x.mcp_servers = ["a"]')
    assert (config.engine.model, config.engine.source) == ("model", str(tmp_path / "model"))
    assert load_mcp_servers(config)["a"].cwd == str(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[gateway]\nprot = 1", "gateway.prot: unknown key"),
        ('gateway.port = "80"', "gateway.port: Input should be a valid integer"),
        ('learner.schedule = "soon"', "learner.schedule: 'soon' is not an interval"),
        ('learner.schedule = "0m"', "learner.schedule"),
        ('learner.schedule = "0 0 30 2 *"', "learner.schedule"),
        ('learner.promote = "never"', "learner.promote"),
        ("learner.max_kl = nan", "learner.max_kl"),
        ('engine.urls = ["localhost:8000"]', "engine.urls.0: should be a URL"),
        ('store.url = "mysql://db"', "store.url: should start with postgresql://"),
        ('engine.vllm_command = "vllm \'serve"', "engine.vllm_command: No closing quotation"),
        ('[agents."a@b"]', "agents.a@b"),
        ("learner.rank = 32", "learner.rank is 32, but engine.max_lora_rank is 16"),  # L3
        ("[agents.x.practice]", "agents.x.practice: there is nothing to practise"),
        ('agents.x.practice.environments = ["chess"]', "no environment named 'chess'; there are helpdesk, sql"),
        ("agents.x.practice = {requests = true, group_size = 1}", "group_size should be 2 or more"),
        ("[environments.chess]", "environments.chess.file: name its Python file"),
        ("data_dir = ", "pawl.toml: Invalid value"),
        pytest.param("data_dir = " + "[" * 1000, "pawl.toml: it is nested too deeply", id="too deep"),
        ('data_dir = "~no-such-user"', "data_dir: no such user's home folder"),
        ('engine.model = "~no-such-user"', "engine.model: no such user's home folder"),
        ('store.ledger = "a\\u0000"', "store.ledger: a path cannot hold a null character"),
        ('privacy.patterns = ["a{99999999999}"]', "privacy.patterns.0: not a regular expression"),
        ('agents.x.mcp_servers = ["desk"]', "agents.x.mcp_servers: no server named 'desk'"),
    ],
)
def test_a_mistake_names_its_key_in_one_line(tmp_path, text, message):
    with pytest.raises(PawlError, match=re.escape(message)) as raised:
        load_mcp_servers(load(tmp_path, text))
    assert "\n" not in str(raised.value)


def test_a_mistake_in_mcp_json_names_the_server_and_not_its_secrets(tmp_path):
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"a": {"env": {"TOKEN": "hush"}}}}))
    with pytest.raises(PawlError, match=r'mcpServers\.a: needs either "command" or "url"$'):
        load_mcp_servers(load(tmp_path, 'agents.x.mcp_servers = ["a"]'))


def test_schedules():
    noon = datetime(2030, 1, 1, 12).timestamp()
    waits = [next_run(schedule, noon) - noon for schedule in ("15m", "1.5h", "0 3 * * *", "manual")]
    assert waits == [900, 5400, 15 * 3600, float("inf")]
