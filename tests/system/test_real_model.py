"""The default model, around the whole loop, and where only a model that knows language will do."""

import json

import pytest
from huggingface_hub import try_to_load_from_cache

from _pawl_core import Step
from _pawl_core.chat import tool_call
from _pawl_core.config import Config, EngineConfig
from _pawl_learner import DataParallel
from _pawl_learner.signals import comments as hints
from _pawl_learner.signals.sentiment import ToneReader
from tests.support.processes import started
from tests.support.wire import ROUTE, user

MODEL = EngineConfig().model
TICKETS = ["My card has not arrived.", "Where is my new card?", "My card is late.", "I am waiting for my card."]

needs_the_model = pytest.mark.skipif(
    not isinstance(try_to_load_from_cache(MODEL, "model.safetensors"), str),
    reason=f"{MODEL} is not downloaded; `./run up` or `.ci/run` does that",
)


@needs_the_model
@pytest.mark.timeout(900)
@pytest.mark.long
@pytest.mark.slow
def test_thumbs_down_move_greedy_traffic_to_another_desk_without_a_restart(tmp_path):
    def route(ticket):
        record = client.record(client.ask(ticket, temperature=0, max_tokens=32).id)
        (call,) = [call for step in record["steps"] for call in step["tool_calls"]]
        assert not record["steps"][0]["tool_results"][0]["failed"]
        return record, json.loads(call["function"]["arguments"])["desk"]

    with started("up", tmp_path, {"learner": {"schedule": "manual", "batch_size": 1}}) as client:
        disliked = {}
        for ticket in TICKETS:
            record, disliked[ticket] = route(ticket)
            client.rate(record["id"], "down")
        run = client.train(seconds=600)
        assert (run["status"], run["version"]) == ("done", "v1")
        # So few ratings cannot show it to be better, so the operator has to vouch for it.
        assert client.admin("/agents/support")["canary"]["version"] == "v1"
        client.http.post("/admin/agents/support/promote").raise_for_status()
        for ticket in TICKETS:
            record, desk = route(ticket)
            assert record["version"] == "v1"
            assert desk != disliked[ticket]


@needs_the_model
@pytest.mark.slow
def test_the_base_model_reads_tone_and_follows_a_hint():
    policy = DataParallel(Config()).policy
    tones = {"No, you got that all wrong.": 0, "Wonderful, thank you!": 1, "Where is the nearest branch?": None}
    assert ToneReader().approvals(policy, list(tones)) == list(tones.values())

    routed = [tool_call("c", "route_ticket", '{"desk": "cards"}')]
    steps = {0: Step(MODEL, "base", "r", {}, user(TICKETS[0]), [ROUTE], tool_calls=routed)}
    cases = [hints.open_case(comment, steps) for comment in ("Not cards, this is one for fraud.", "Useless.")]
    hints.retry(policy, cases, lambda questions: [None] * len(questions))
    assert (cases[0].correction.tool_calls[0]["function"]["arguments"], cases[1].correction) == (
        '{"desk":"fraud"}',
        None,
    )
