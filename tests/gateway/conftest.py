from contextlib import ExitStack

import pytest

from tests.support.gateway import gateway
from tests.support.scripted import MODEL, ScriptedEngine
from tests.support.serving import running
from tests.support.toolbox import create_toolbox


@pytest.fixture
def engine():
    scripted = ScriptedEngine()
    with running(scripted.app) as scripted.url:
        yield scripted


@pytest.fixture
def tool_calls():
    return []


@pytest.fixture
def toolbox_url(tool_calls):
    with running(create_toolbox(tool_calls).streamable_http_app()) as url:
        yield f"{url}/mcp"


@pytest.fixture
def start(tmp_path, engine, toolbox_url):
    """Starts a gateway, and stops the one before it. The data stays."""
    with ExitStack() as stack:

        def start(servers=None, **settings):
            stack.close()
            servers = servers or {"toolbox": {"url": toolbox_url}}
            support = {"system": "Be brief.", "mcp_servers": list(servers), "max_steps": 3}
            defaults = {"engine": {"model": MODEL, "urls": [engine.url]}, "agents": {"support": support, "plain": {}}}
            return stack.enter_context(gateway(tmp_path, defaults | settings, servers))

        yield start


@pytest.fixture
def pawl(start):
    return start()


@pytest.fixture(params=[False, True], ids=["plain", "streamed"])
def stream(request):
    return request.param
