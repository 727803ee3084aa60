"""Tasks as data: a request, and the calls or the answer that it should get."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, Self

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from _pawl_core import Interaction, Json, folded, loads_shallow, mentions, transcript, whole_words
from _pawl_core.chat import Message, Tool
from pawl_environments._tasks.json_lines import read_json_lines
from pawl_environments._tasks.recorded_world import RecordedWorld, call_key
from pawl_environments._types import Call, Environment, Episode, Task, World
from pawl_sandboxes import Sandboxes

_NO_RESULT = "Done."
# A reply passes at this word-level F1 with the case's own.
_PASSING_F1 = 0.8

_Text = Annotated[str, Field(pattern=r"\S")]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class ExpectedCall(_Strict):
    name: _Text
    arguments: Json = {}
    # What the tool answers, where no server does.
    result: Annotated[str, BeforeValidator(lambda r: r if isinstance(r, str) else json.dumps(r))] = _NO_RESULT
    # The agent may make it, and need not.
    optional: bool = False
    # Its place in a recorded episode. Calls with the same number were made together.
    step: int | None = None


class Case(_Strict):
    prompt: _Text
    history: list[Message] = []
    # The last reply must hold these words, or be worded like `reply`.
    answer: _Text | None = None
    reply: _Text | None = None
    # A reply that is worded more like this than like `reply` fails.
    wrong_reply: str | None = None
    calls: list[ExpectedCall] | None = None
    free_tools: list[str] = []
    hint: str = ""
    tools: list[Tool] | None = None
    split: Annotated[Literal["train", "test"], BeforeValidator(lambda word: str(word).strip().lower())] | None = None

    @property
    def is_bare(self) -> bool:
        """It has no check, so the agent's rewards rank its attempts. Optional calls are only recordings."""
        return not (self.answer or self.reply or any(not call.optional for call in self.calls or []))

    @model_validator(mode="after")
    def _doing_nothing_fails(self) -> Self:
        if self.is_bare and (self.calls == [] or self.split == "test"):
            raise ValueError('needs "answer", "reply" or "calls", or doing nothing would pass')
        return self

    @model_validator(mode="after")
    def _steps_are_complete(self) -> Self:
        numbered = {call.step is not None for call in self.calls or [] if not call.optional}
        if len(numbered) > 1:
            raise ValueError('either every call has a "step", or none has')
        if True in numbered and self.free_tools:
            raise ValueError('a recording has no result for "free_tools", so they cannot go with "step"')
        return self


class Cases(Environment):
    def __init__(self, cases: Sequence[Case], default_tools: Sequence[Json] = ()) -> None:
        self.cases = cases
        # These are offered where neither the case nor a server has tools.
        self.default_tools = list(default_tools)

    def tasks(self) -> Iterable[Task]:
        for case in self.cases:
            history = [message.plain() for message in case.history]
            split = "train" if case.is_bare else case.split
            yield Task(case.prompt, case, history=history, split=split, hint=case.hint)

    @contextmanager
    def world(self, task: Task, sandboxes: Sandboxes) -> Iterator[World]:
        yield self.recorded_world(task.data)

    def recorded_world(self, case: Case) -> RecordedWorld:
        steps: defaultdict[int, list[Call]] = defaultdict(list)
        recording = [Call(call.name, call.arguments, call.result, failed=False) for call in case.calls or []]
        for call, recorded in zip(case.calls or [], recording, strict=True):
            if call.step is not None and not call.optional:
                steps[call.step].append(recorded)
        return RecordedWorld(
            verify=None if case.is_bare else partial(score, case),
            # Were every other call to fail, an attempt that made none would look best.
            examples=[] if case.is_bare else None,
            tools=None if case.tools is None else [tool.model_dump(exclude_unset=True) for tool in case.tools],
            default_tools=self.default_tools,
            recording=recording,
            recorded_steps=[steps[number] for number in sorted(steps)],
            needed=[call.name for call in case.calls or [] if not call.optional],
        )


def is_bare_prompt(task: Task) -> bool:
    return isinstance(task.data, Case) and task.data.is_bare


def score(case: Case, episode: Episode) -> float:
    if case.calls is not None and not _made_the_calls(case.calls, episode.calls, case.free_tools):
        return 0
    if case.answer and not mentions(episode.answer, case.answer):
        return 0
    return _likeness(episode.answer, case.reply, case.wrong_reply) if case.reply else 1


def _likeness(answer: str, right: str, wrong: str | None) -> float:
    """Returns 1 for a pass. One word can make a reply wrong, which the F1 alone would hardly show."""
    f1, numbers = _word_f1(answer, right), [set(re.findall(r"\d+", folded(each))) for each in (right, answer)]
    is_wrong = numbers[0] - numbers[1] or (wrong and _word_f1(answer, wrong) > f1)
    return min(f1 / _PASSING_F1, 1) / (2 if is_wrong else 1)


def _made_the_calls(expected: Sequence[ExpectedCall], made: Sequence[Call], free: Sequence[str]) -> bool:
    """Returns whether the expected calls were made, in any order, and no others. Calling everything must not pass."""
    required = Counter(call_key(call.name, call.arguments) for call in expected if not call.optional)
    allowed = Counter(call_key(call.name, call.arguments) for call in expected)
    worked = Counter(call_key(call.name, call.arguments) for call in made if not call.failed)
    tried = Counter(call_key(call.name, call.arguments) for call in made if call.name not in free)
    return required <= worked and tried <= allowed


def _word_f1(text: str, other: str) -> float:
    ours, theirs = (Counter(whole_words(each)) for each in (text, other))
    return 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)


def read_cases(file: Path) -> list[Case]:
    return [case for _, case in read_json_lines(file, Case, "case")]


def case_from(interaction: Interaction, *, in_steps: bool = False) -> Case | None:
    """Returns a case for the turn since the user's last message, or None if there is nothing to score against.

    With `in_steps`, a turn that called tools in several steps keeps them, so that episodes roll out along it.
    """
    if interaction.status != "completed" or interaction.finish_reason == "length" or not interaction.steps:
        return None
    last = interaction.steps[-1]
    messages = [*last.own_messages, *transcript(last.content, last.tool_calls, last.tool_results)]
    asked = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if not asked or not all(isinstance(message["content"], str) for message in messages):
        return None
    try:
        calls = calls_in(messages[asked[-1] :])
        if not (in_steps and len({call["step"] for call in calls if not call["optional"]}) > 1):
            calls = [call | {"step": None} for call in calls]
        acted = any(not call["optional"] for call in calls)
        request = {"prompt": messages[asked[-1]]["content"], "history": messages[: asked[-1]], "tools": last.tools}
        # Where the agent acted, its calls are the outcome, and it may report them in any words.
        checks = {"calls": calls, "reply": None if acted else last.content}
        return Case.model_validate({**request, **checks, "split": "train"})
    except (orjson.JSONDecodeError, ValidationError):
        return None


def calls_in(turn: Sequence[Json]) -> list[Json]:
    calls: list[Json] = []
    by_id: dict[str, Json] = {}
    for number, message in enumerate(turn):
        for call in message.get("tool_calls", []):
            arguments = loads_shallow(call["function"]["arguments"] or "{}")
            calls.append({"name": call["function"]["name"], "arguments": arguments, "optional": False, "step": number})
            by_id[call["id"]] = calls[-1]
        if answered := by_id.get(message.get("tool_call_id", "")):
            # A call that failed is no part of what was liked.
            answered |= {"result": message["content"], "optional": message["content"].startswith("Error:")}
    return calls
