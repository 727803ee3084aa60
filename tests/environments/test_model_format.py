"""Practice and `pawl eval` take the model's format from the store."""

from contextlib import closing

from _pawl_core.config import load_config
from _pawl_core.formats import ModelFormat
from _pawl_store import Store
from tests.support.gateway import write_config
from tests.support.scripted import MODEL


def test_an_episode_thinks_as_its_agent_does_and_samples_the_whole_distribution(stage, engine, tmp_path):
    switch = {"thinking_on": {"thinking": True}, "thinking_off": {"thinking": False}}
    with closing(Store(load_config(write_config(tmp_path, {"engine": {"model": MODEL}})))) as store:
        store.model_formats.publish(ModelFormat(**switch, sampling={"temperature": 0.6, "top_k": 20}))
    stage("helpdesk", agents={"support": {"thinking": False}}).play("Done.")
    sent = engine.requests[0]
    assert (sent["chat_template_kwargs"], sent["temperature"], sent["top_k"]) == ({"thinking": False}, 1, -1)
