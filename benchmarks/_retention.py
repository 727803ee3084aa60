"""General ability, on made-up items of kinds that neither the gate nor rehearsal has."""

import re
from collections.abc import Iterator
from itertools import islice
from random import Random
from statistics import fmean

from _pawl_core import Json
from _pawl_core.config import Config
from _pawl_learner.samples.generate import GenerationRequest, generate_all
from _pawl_store import Store
from pawl_environments._rollouts import open_rollout_runner

ITEMS = 500

_THINGS = ["lamp", "rope", "coin", "brush", "kettle", "ladder", "pillow", "basket", "candle", "mirror", "spoon"]
_PLACES = ["attic", "garage", "kitchen", "garden", "cellar", "office", "hallway", "shed"]
_COLOURS = ["green", "purple", "orange", "brown", "pink", "grey", "white", "black"]


def _items(rng: Random) -> Iterator[tuple[str, str]]:
    while True:
        a, b = rng.sample(range(2, 60), 2)
        things, places, colours = (rng.sample(words, 3) for words in (_THINGS, _PLACES, _COLOURS))
        at = rng.randrange(3)
        yield f"What is {a} + {b}? Give only the number.", str(a + b)
        yield f"What is {a % 11 + 2} times {b % 11 + 2}? Give only the number.", str((a % 11 + 2) * (b % 11 + 2))
        yield f"Continue with one number: {a}, {a + at + 2}, {a + 2 * (at + 2)},", str(a + 3 * (at + 2))
        stored = " ".join(f"The {thing} is in the {place}." for thing, place in zip(things, places, strict=True))
        yield f"{stored} Where is the {things[at]}? Give only the place.", places[at]
        painted = ", ".join(f"a {colour} {thing}" for thing, colour in zip(things, colours, strict=True))
        yield f"I have {painted}. Which thing is {colours[at]}? Give only its name.", things[at]


def _is_right(reply: str, answer: str) -> bool:
    """By the last candidate for an answer in the reply, since it may restate the question first."""
    kind = next((words for words in (_THINGS, _PLACES) if answer in words), [r"\d+"])
    return re.findall(rf"\b(?:{'|'.join(kind)})\b", reply.lower())[-1:] == [answer]


def retention(config: Config, store: Store, agent: str) -> Json:
    """The same items for the base model and the live version, greedily, without the agent's prompt or tools."""
    items = dict(islice(_distinct(_items(Random(0))), ITEMS))
    questions = [
        GenerationRequest([{"role": "user", "content": q}], [], {"temperature": 0, "max_tokens": 12}) for q in items
    ]
    live, marks = store.registry.servable(agent, store.registry.state(agent).live), []
    with open_rollout_runner(config, store, agent, 1) as runner, runner.guest_pool.holding(live):
        for version in (None, live):
            steps = generate_all(config, runner, version, questions)
            marks.append([_is_right(step.content, answer) for step, answer in zip(steps, items.values(), strict=True)])
    before, after = map(fmean, marks)
    changed = sum(first != second for first, second in zip(*marks, strict=True))
    return {"base_ability": before, "ability": after, "retention_drop": 100 * (before - after), "changed": changed}


def _distinct(items: Iterator[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    seen = set()
    for item in items:
        if item not in seen:
            seen.add(item)
            yield item
