"""`mcp.json`, as other hosts write it."""

import json
import re

import pytest

from _pawl_core import PawlError
from _pawl_core.config import McpServer, load_config, load_mcp_servers

CLAUDE = """{"globalShortcut": "", "mcpServers": {
    "a": {"command": "run", "args": ["--port", 80], "env": {"TOKEN": "${API_TOKEN}", "DEBUG": true}},
    "b": {"type": "http", "url": "${BASE:-http://localhost}/mcp", "headers": {"Authorization": "Bearer ${API_TOKEN}"}},
    "unused": {"type": "ws", "url": "${NOT_SET}"}}}"""
CURSOR = """\ufeff{"mcpServers": {\r
    "a": {"command": "run", "args": ["--port", "80"], "envFile": "${workspaceFolder}${/}.env", "env": {"DEBUG": true}},
    "b": {"url": "http://localhost/mcp", "headers": {"authorization": "Bearer ${env:API_TOKEN}"}, "env": null}}}"""
VS_CODE = """{
    // Asked for at the first start.
    "inputs": [{"type": "promptString", "id": "api-token", "password": true}, {"id": "port", "default": "80"}],
    "servers": {
        "a": {"type": "stdio", "command": "run", "args": ["--port", "${input:port}",],
              "env": {"TOKEN": "${input:api-token}", "DEBUG": "true"}},
        /* Remote. */
        "b": {"type": "streamableHttp", "url": "http://localhost/mcp", "headers": {"Authorization": "Bearer hush"}},
    },
}"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "hush")
    monkeypatch.delenv("PORT", raising=False)

    def load(text, names=("a", "b"), more=""):
        (tmp_path / ".env").write_text("TOKEN=hush\nPAWL_API_KEY=own")
        (tmp_path / "wide.env").write_text("TOKEN=hush", encoding="utf-16")
        (tmp_path / "mcp.json").write_text(text)
        (tmp_path / "pawl.toml").write_text(f"agents.x.mcp_servers = {list(names)}\n{more}")
        return load_mcp_servers(load_config(tmp_path / "pawl.toml"))

    return load


@pytest.mark.parametrize(
    "text", [CLAUDE, CURSOR, VS_CODE, f'{{"mcp": {VS_CODE}}}'], ids=["claude", "cursor", "code", "settings"]
)
def test_each_hosts_spelling_gives_the_same_servers(load, text):
    a, b = load(text).values()
    assert (a.command, a.args, a.env) == ("run", ["--port", "80"], {"TOKEN": "hush", "DEBUG": "true"})
    assert (b.url, b.headers) == ("http://localhost/mcp", {"authorization": "Bearer hush"})


def test_a_shell_script_keeps_its_own_variables(load):
    entry = {"command": "sh", "args": ["-c", "echo ${x} ${env:API_TOKEN}"]}
    assert load(json.dumps({"mcpServers": {"a": entry}}), "a")["a"].args[1] == "echo ${x} hush"


@pytest.mark.parametrize(
    ("entry", "more", "message"),
    [
        ({"command": "${env:NOT_SET}"}, "", "mcpServers.a: ${env:NOT_SET} needs the environment variable NOT_SET"),
        ({"command": "a", "env": {"K": "${input:db-pass}"}}, "", "the environment variable DB_PASS"),
        ({"command": "a", "env": {"K": "${PAWL_ADMIN_KEY}"}}, "", "Pawl's own key"),
        ({"command": "a", "envFile": "none"}, "", "mcpServers.a.envFile: there is no file"),
        ({"command": "a", "envFile": "x" * 300}, "", "mcpServers.a.envFile: there is no file"),
        ({"command": "a", "envFile": "wide.env"}, "", "wide.env: not UTF-8 text"),
        ({"url": "http://localhost", "type": "ws"}, "", "mcpServers.a.type"),
        ({"url": "http://localhost", "headers": {"a": "hush\né"}}, "", "mcpServers.a.headers.a: a header should"),
        ({"command": "a"}, "mcp.forward.b.user = true", "mcp.forward.b: no agent has"),
        ({"command": "a"}, 'mcp.forward.a.headers = ["Authorization"]', "Pawl's own key"),
    ],
)
def test_a_mistake_names_its_cause(load, entry, more, message):
    with pytest.raises(PawlError, match=re.escape(message)) as raised:
        load(json.dumps({"mcpServers": {"a": entry}}), "a", more)
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("JIRA_PROJECT_KEY", "PLATFORM", False),
        ("SONAR_PROJECT_KEY", "acme_billing-service", False),
        ("PARTITION_KEY", "customerId", False),
        ("USE_AUTH", "disabled", False),
        ("POSTHOG_PROJECT_KEY", "phc_x7Kq92LmN4pRs8", True),
        ("JIRA_API_KEY", "PLATFORM", True),
        ("WEATHER_KEY", "swordfish", True),
        ("PROJECT_PASSWORD", "required", True),
    ],
)
def test_a_key_that_only_names_something_is_no_secret(name, value, is_secret):
    assert McpServer(command="server", env={name: value}).secrets == (value,) * is_secret
