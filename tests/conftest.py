import json
from functools import cache
from pathlib import Path

import jsonschema
import pytest

from tests.support import postgres

SHARED_DATA = Path(__file__).parents[2] / "shared/data"


@pytest.fixture(autouse=True)
def _no_keys(monkeypatch):
    for name in ("PAWL_API_KEY", "PAWL_ADMIN_KEY", "PAWL_ENGINE_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    """Keyless gateways keep their admin keys there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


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
