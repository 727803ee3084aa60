import json
import re

import pytest

from tests.support.scripted import Say, ScriptedEngine
from tests.support.serving import running


@pytest.fixture
def judge():
    """A hosted model that gives each attempt `judge.likes(its messages)`, and 0 to the decoy."""
    server = ScriptedEngine("large")

    def answer(body):
        mark, *lines, _ = body["messages"][1]["content"].split("\n")
        attempts = list(map(json.loads, lines[2:]))
        scores = [0 if is_decoy(each) else server.likes(each) for each in attempts]
        return Say(json.dumps({"mark": mark, "scores": scores}))

    server.improvises = answer
    with running(server.app) as url:
        server.settings = {"url": f"{url}/v1", "model": "large"}
        yield server


def is_decoy(attempt):
    return bool(re.fullmatch(r"([bcdfgkpqvxz]{6} ?){6}", attempt[0]["content"]))
