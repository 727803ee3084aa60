"""Runs schemathesis on a gateway of its own, and fails on any server error. It is too slow for the test suite.

.venv/bin/python -m tests.fuzz_api PATH/TO/schemathesis [its options]
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from pydantic.json_schema import models_json_schema

from _pawl_control import CreateKey
from _pawl_control.lessons import WriteLesson
from _pawl_control.release import requests as commands
from _pawl_core.http import new_app
from _pawl_gateway import app as _app
from _pawl_gateway.admin.comparison import Comparison
from _pawl_gateway.api import feedback as _feedback
from _pawl_gateway.api.chat_request import ClientRequest
from _pawl_gateway.api.responses.request import ResponseRequest
from tests.support.gateway import gateway
from tests.support.scripted import MODEL, ScriptedEngine
from tests.support.serving import running

# The routes read their own bodies, so FastAPI does not know these. By the end of the path.
BODIES = {
    "/completions": ClientRequest,
    "/responses": ResponseRequest,
    "/feedback": _feedback.FeedbackRequest,
    "/tokens": _feedback._TokenRequest,
    "/batch": _feedback._Batch,
    "/promote": commands.Promote,
    "/rollback": commands.Rollback,
    "/pin": commands.Pin,
    "/quarantines": commands.AddQuarantine,
    "/raters": commands.MarkRater,
    "/forget": commands.Forget,
    "/lessons": WriteLesson,
    "/{lesson_id}": WriteLesson,
    "/keys": CreateKey,
    "/compare": Comparison,
}


def description(app, reply):
    """With a real agent and a real reply, so that requests get past the first look-up."""
    models = [(model, "validation") for model in set(BODIES.values())]
    named, definitions = models_json_schema(models, ref_template="#/components/schemas/{model}")
    described = app.openapi()
    del described["paths"]["/v1/responses/{response_id}/cancel"]  # It refuses whatever it is sent, and reads no id.
    (schemas := described["components"]["schemas"]).update(definitions["$defs"])
    for name in ("ClientRequest", "ResponseRequest"):
        schemas[name]["properties"]["model"] = {"enum": ["support"]}
    for name in ("FeedbackRequest", "_TokenRequest"):
        schemas[name]["properties"]["id"] = {"enum": [reply]}
    for path, operations in described["paths"].items():
        for method, operation in operations.items():
            for parameter in operation.get("parameters", ()):
                if parameter["name"] == "name" and "/agents/" in path:
                    parameter["schema"] = {"enum": ["support"]}
            if method == "post" and (model := BODIES.get(path[path.rindex("/") :])):
                operation["requestBody"] = {"content": {"application/json": {"schema": named[model, "validation"]}}}
    return described


def main(program, *options):
    os.environ["PAWL_ADMIN_KEY"], app = "fuzz", new_app()

    def same_app(lifespan):
        app.router.lifespan_context = lifespan
        return app

    with TemporaryDirectory() as folder, running(ScriptedEngine().app) as url, patch.object(_app, "new_app", same_app):
        settings = {"engine": {"model": MODEL, "urls": [url]}, "agents": {"support": {}}}
        with gateway(Path(folder), settings) as pawl:
            reply = pawl.post_chat({"authorization": "Bearer fuzz"}).json()["id"]
            Path(folder, "api.json").write_text(json.dumps(description(app, reply)))
            aim = ["api.json", "--url", pawl.url, "--header", "Authorization: Bearer fuzz"]
            return subprocess.run(
                [program, "run", *aim, "--checks", "not_a_server_error", *options], cwd=folder
            ).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
