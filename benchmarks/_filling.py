"""Fills a store through its own code, with interactions of the instant engine's shape."""

import time
from contextlib import closing
from random import Random

from _pawl_agent import Agent
from _pawl_core import BASE, Feedback, Interaction, InteractionIds, Step
from _pawl_core.config import Config
from _pawl_store import Store
from benchmarks._gateways import AGENT
from benchmarks._instant import MODEL, OWN_TOKENS, REPLY_TOKENS, SHARED_TOKENS
from benchmarks._wrk import chat_request

RATED_ONE_IN = 10

_BATCH = 1000
_USERS = 10_000
_ANSWER = " the card is" * (REPLY_TOKENS // 3)


def fill(config: Config, count: int, rng: Random) -> list[str]:
    """A tenth are rated, and a run has seen those. Returns some of the ids, from all over."""
    revision, some = Agent(AGENT, config.agents[AGENT], {}).revision, []
    with closing(Store(config)) as store:
        ids = InteractionIds(store.id_secret)
        for start in range(0, count, _BATCH):
            batch = [_interaction(ids, revision, rng) for _ in range(min(_BATCH, count - start))]
            with store.transaction():
                store.interactions.add_many([(each, None) for each in batch])
                seen = {each.id: store.feedback.put(_thumb(each, rng)) for each in batch[::RATED_ONE_IN]}
                store.training_queue.mark_consumed("run", seen, {}, set(seen), {})
            some += [each.id for each in batch[1::20]]
    return some


def _interaction(ids: InteractionIds, revision: str, rng: Random) -> Interaction:
    name, messages = ids.new("anonymous"), chat_request(AGENT, rng.randbytes(8).hex())["messages"]
    step = Step(MODEL, BASE, revision, {"temperature": 1.0}, messages, [], content=_ANSWER, finish_reason="stop")
    # Bytes, so that a tiny model's tokenizer can read them.
    step.prompt_token_ids = [7] * SHARED_TOKENS + list(rng.randbytes(OWN_TOKENS))
    step.token_ids, step.logprobs = list(rng.randbytes(REPLY_TOKENS)), [-0.5] * REPLY_TOKENS
    step.usage = {"prompt_tokens": SHARED_TOKENS + OWN_TOKENS, "completion_tokens": REPLY_TOKENS}
    return Interaction(
        *(name, time.time(), AGENT, BASE, revision, "anonymous", f"user-{rng.randrange(_USERS)}", name),
        messages=messages,
        reply={"role": "assistant", "content": _ANSWER},
        finish_reason="stop",
        status="completed",
        fingerprint=rng.randbytes(16).hex(),
        steps=[step],
    )


def _thumb(rated: Interaction, rng: Random) -> Feedback:
    return Feedback(rated.id, rated.key, rated.user, time.time(), rating=rng.choice(["up", "down"]))
