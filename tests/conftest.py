import gc
import json
from collections import Counter
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

import jsonschema
import pytest

from _pawl_core.config import load_config
from _pawl_store import Store
from pawl_environments._rollouts import open_rollout_runner
from pawl_environments._tasks import load_task_set
from tests.support import postgres
from tests.support.gateway import gateway, write_config
from tests.support.scripted import MODEL, ScriptedEngine
from tests.support.serving import running
from tests.support.stage import Stage
from tests.support.toolbox import create_toolbox

SHARED_DATA = Path(__file__).parents[2] / "shared/data"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Files that take longest start first, so that no worker is left with one of them when the others are done."""
    if hasattr(config, "workerinput"):
        long = {item.path for item in items if item.get_closest_marker("long")}
        sizes = Counter(item.path for item in items)
        items.sort(key=lambda item: (item.path not in long, -sizes[item.path]))


@pytest.fixture(autouse=True)
def _no_keys(monkeypatch):
    for name in ("PAWL_API_KEY", "PAWL_ADMIN_KEY", "PAWL_ENGINE_KEY", "PAWL_UPSTREAM_KEY", "PAWL_UPSTREAM_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    """Keyless gateways keep their admin keys there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _quick_collections():
    """The learner collects garbage after each run, which would otherwise go through all that the tests import."""
    gc.freeze()


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    import torch

    from tests.support import tiny

    torch.set_num_threads(1)  # Tiny models gain nothing from more, and would fight the servers for cores.
    return cache(lambda kind: tiny.build_model(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def tiny_model(tiny_models):
    return tiny_models("llama")


@pytest.fixture(scope="session")
def postgres_server():
    if not postgres.programs():
        pytest.skip("Postgres is not installed; `.ci/run` installs it")
    with postgres.running() as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    return postgres_server.new_database()


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request):
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else ""


@pytest.fixture(scope="session")
def conforms():
    """Checks a body against a schema of OpenAI's own API description."""
    path = SHARED_DATA / "openai/openapi.json"
    if not path.exists():
        pytest.skip(f"OpenAI's API description is not at {path}")

    def allow_null(schema):
        # The description mixes OpenAPI 3.0's `nullable` into 3.1.
        return {"anyOf": [schema, {"type": "null"}]} if schema.get("nullable") is True else schema

    components = json.loads(path.read_text(), object_hook=allow_null)["components"]

    def check(body, name):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        jsonschema.Draft202012Validator(schema).validate(body)

    return check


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


@pytest.fixture
def stage(tmp_path, engine):
    with ExitStack() as stack:

        def stage(name, servers=None, **settings):
            settings = {
                "engine": {"model": engine.model, "urls": [engine.url]},
                "sandbox": {"backend": "bubblewrap"},
                **settings,
            }
            config = load_config(write_config(tmp_path, settings, servers))
            runner = stack.enter_context(
                open_rollout_runner(config, stack.enter_context(closing(Store(config))), "support", 4)
            )
            return Stage(runner, engine, load_task_set(config, name, []))

        yield stage
