"""Chooses the kinds of task to write: more of what fails (SwS), more of the traffic, and some for every tool."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from random import Random
from typing import TypeVar

from _pawl_core.chat import ArgumentSchema
from _pawl_core.privacy import COMMON_WORDS, words_in
from _pawl_learner.own_work.drafts import Seed, listed_values, unstated
from _pawl_store import WrittenTask
from pawl_environments._tasks import LoggedTurn, PersonalDetails, Setting

T = TypeVar("T")

_LIKE_CHARACTERS = 300


def draw_seeds(
    own: Setting,
    marked: Sequence[LoggedTurn],
    traffic: Sequence[LoggedTurn],
    written: Sequence[tuple[WrittenTask, Setting]],
    details: PersonalDetails,
    count: int,
    rng: Random,
) -> list[Seed]:
    """Four sources share the tasks equally, or as many of them as have anything."""

    def like(turns: Sequence[LoggedTurn]) -> list[Seed]:
        return list(islice(filter(None, (_like_turn(turn, details) for turn in _shuffled(turns, rng))), count))

    failing = [_like_task(task, setting) for task, setting in written if task.passes < task.attempts / 2]
    sources = [
        like(marked),
        _shuffled([*like([each for each in traffic if each.went_wrong]), *failing], rng),
        like([each for each in traffic if not each.went_wrong]),
        _from_tools(own, rng),
    ]
    turns: Iterator[Iterator[Seed]] = cycle([cycle(each) for each in sources if each])
    before = _called_before(traffic)
    return [
        replace(seed, free_tools=sorted({*seed.free_tools, *before[seed.function["name"]]}))
        for seed in map(next, islice(turns, count))
    ]


def _from_tools(own: Setting, rng: Random) -> list[Seed]:
    """A third are incomplete. If every task asked for a call, the agent would learn to call whatever it is told."""
    seeds = [Seed(own, tool["function"]) for tool in own.tools]
    threes = zip(*(_shuffled(seeds, rng) for _ in range(3)), strict=True)
    return [each for first, second, third in threes for each in (first, second, replace(third, incomplete=True))]


def _like_turn(turn: LoggedTurn, details: PersonalDetails) -> Seed | None:
    """Only a call that people approved gives a label. Any other gives just a tool, and a request to take after."""
    setting, approved = Setting.of_turn(turn), turn.approved_calls
    if turn.approved and not approved:
        return None  # The right reply was an answer, so a request like it must not be given a call.
    calls = [(each.name, each.arguments) for each in approved or turn.calls]
    if not (function := setting.function(calls[0][0] if calls else _nearest_tool(turn))):
        return None
    seed = Seed(setting, function, like=details.masked(turn.prompt, _LIKE_CHARACTERS))
    if not (calls and ArgumentSchema(seed.parameters).accepts(arguments := calls[0][1])):
        return seed
    shown = details.masked(json.dumps(arguments, ensure_ascii=False), _LIKE_CHARACTERS)
    seed = replace(seed, names=list(arguments), like_arguments=shown)
    if not approved:
        return seed
    kept = listed_values(function, arguments)
    return replace(seed, kept=kept, implied=unstated(turn.prompt, kept), free_tools=[name for name, _ in calls[1:]])


def _nearest_tool(turn: LoggedTurn) -> str:
    """For a turn that went wrong without a call: the tool whose description shares most words with the request."""
    asked = words_in(turn.prompt) - COMMON_WORDS if turn.went_wrong else set()
    functions = (tool["function"] for tool in turn.tools)
    shared = {each["name"]: asked & words_in(f"{each['name']} {each.get('description')}") for each in functions}
    return str(max(filter(shared.get, shared), key=lambda name: len(shared[name]), default=""))


def _like_task(task: WrittenTask, setting: Setting) -> Seed:
    function = setting.function(task.tool) or {}
    if task.incomplete:
        return Seed(setting, function, free_tools=task.free_tools, incomplete=True)
    kept = listed_values(function, task.arguments)
    return Seed(setting, function, list(task.arguments), kept, task.implied, task.request, free_tools=task.free_tools)


def _called_before(traffic: Sequence[LoggedTurn]) -> defaultdict[str, set[str]]:
    """Returns, for each tool, those that approved turns called on their way to it."""
    before: defaultdict[str, set[str]] = defaultdict(set)
    for turn in traffic:
        names = [call.name for call in turn.approved_calls]
        for at, name in enumerate(names):
            before[name].update(names[:at])
    return before


def _shuffled(items: Sequence[T], rng: Random) -> list[T]:
    return rng.sample(items, len(items))
