"""The embedded engine in a thread of the test's own process."""

from contextlib import contextmanager

import httpx2

from _pawl_core.config import EngineConfig
from _pawl_engine.embedded import Engine, create_app
from tests.support.serving import running
from tests.support.wire import user


class Served:
    def __init__(self, engine, http):
        self.engine, self.http = engine, http

    def body(self, text="Hello there!", **fields):
        defaults = {"model": self.engine.model_name, "messages": user(text), "max_tokens": 12, "ignore_eos": True}
        return defaults | {"logprobs": True, "return_token_ids": True} | fields

    def post(self, *text, **fields):
        return self.http.post("/v1/chat/completions", json=self.body(*text, **fields))

    def ask(self, *text, **fields):
        return self.post(*text, **fields).raise_for_status().json()

    def load(self, name, path):
        return self.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path)})


@contextmanager
def serve(folder, **settings):
    engine = Engine(EngineConfig(model=str(folder), **settings))
    with running(create_app(engine)) as url, httpx2.Client(base_url=url, timeout=120) as http:
        yield Served(engine, http)


def tokens(reply):
    return reply["choices"][0]["token_ids"]


def content(reply):
    return reply["choices"][0]["message"]["content"]
