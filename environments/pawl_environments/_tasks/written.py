"""The tasks that a model wrote, as an environment. Each asks for one call or a question, and its tools are imitated."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile

from _pawl_agent import with_instructions
from _pawl_core import Json, loads_exact, mentions, text_of
from _pawl_core.chat import ArgumentSchema, converted_call, leaves, tool_call, tool_name, value_at, with_value
from _pawl_core.config import Config
from _pawl_store import Store, WrittenTask
from pawl_environments._tasks.catalogue import practice_copies
from pawl_environments._tasks.details import PersonalDetails
from pawl_environments._tasks.logged import LoggedTurn, Recordings
from pawl_environments._tasks.recorded_world import RecordedWorld, call_key
from pawl_environments._tasks.task_set import TaskSet, make_task_set
from pawl_environments._types import Call, Environment, Task, World
from pawl_sandboxes import Sandboxes

WRITTEN = "(written)"
# A tool whose name has one of these words only reads, so an agent may call it on its way to another.
_READING = re.compile(r"(?<![a-z])(get|list|search|find|look_?up|read|fetch|check|describe|show|view|schema)(?![a-z])")
# An answer with none of these does not ask for anything, and may even claim that the work is done.
_ASKING = re.compile(
    r"[?\N{FULLWIDTH QUESTION MARK}\N{ARABIC QUESTION MARK}]|\bplease (provide|tell|give|specify)\b", re.I
)


@dataclass(frozen=True)
class Setting:
    """The system prompt and the tools under which a written task is played: the agent's, or a logged turn's."""

    system: list[Json]
    tools: list[Json]
    turn: LoggedTurn | None = None

    @classmethod
    def of_agent(cls, config: Config, store: Store, agent: str) -> "Setting":
        system = with_instructions(config.agents[agent].system, store.registry.instructions(agent))
        return cls([{"role": "system", "content": system}] * bool(system), store.registry.tools(agent))

    @classmethod
    def of_turn(cls, turn: LoggedTurn) -> "Setting":
        return cls([each for each in turn.history[:1] if each["role"] == "system"], turn.tools, turn)

    def function(self, name: str) -> Json | None:
        return next((each["function"] for each in self.tools if tool_name(each) == name), None)

    def schema(self, name: str) -> Json:
        return (self.function(name) or {}).get("parameters") or {}

    def lacking(self, task: WrittenTask) -> list[str]:
        return [name for name in required_of(self.schema(task.tool)) if name not in task.arguments]

    def fits(self, task: WrittenTask) -> bool:
        """Whether the task's call is as valid as it was, and raters still approve of the values that it implies."""
        if not self.function(task.tool):
            return False
        if ArgumentSchema(self.schema(task.tool)).accepts(task.arguments) == task.incomplete:
            return False
        approved = self.turn.approved_calls if self.turn else []
        return all(
            any(call.name == task.tool and call.arguments.get(name) == task.arguments[name] for call in approved)
            for name in task.implied
        )


@dataclass
class WrittenTasks(Environment):
    written: Sequence[tuple[WrittenTask, Setting]]
    details: PersonalDetails
    # With None, no tool is imitated, which is enough to see which call comes first.
    recordings: Recordings | None
    # It gets the id of every interaction that an episode has seen something of.
    used: set[str] = field(default_factory=set)

    system = ""

    def tasks(self) -> Iterable[Task]:
        for task, setting in self.written:
            split = "test" if task.split == "test" else "train"
            hint = _hint(task, setting)
            yield Task(task.request, (task, setting), history=setting.system, split=split, hint=hint)  # type: ignore[arg-type]

    @contextmanager
    def world(self, task: Task, sandboxes: Sandboxes) -> Iterator[World]:
        written, setting = task.data
        turn, given = setting.turn, "\n".join(map(text_of, setting.system))
        examples, sources = self.recordings.for_key(turn and turn.asker.key) if self.recordings else (None, set())
        self.used |= sources | ({turn.id} if turn else set())
        yield RecordedWorld(
            verify=lambda episode: solves(written, setting, episode.calls, episode.answer),
            tools=setting.tools,
            examples=examples,
            # A client's system prompt may say who its user is.
            is_personal=partial(self.details.repeated, given=given) if turn else None,
        )


def properties_of(schema: Json) -> dict[str, Json]:
    """A client may have written the schema, so any part of it may be any JSON."""
    declared = found if isinstance(found := schema.get("properties"), dict) else {}
    return {name: each if isinstance(each, dict) else {} for name, each in declared.items()}


def required_of(schema: Json) -> list[str]:
    return list(map(str, names)) if isinstance(names := schema.get("required"), list) else []


def may_call_freely(task: WrittenTask, name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return name != task.tool and (name in task.free_tools or bool(_READING.search(words)))


def solves(task: WrittenTask, setting: Setting, calls: Sequence[Call], answer: str) -> bool:
    """Whether the task's call was made once, and no other but free ones. A copy may refuse a made-up id, so a call
    that fails counts too. An incomplete request is solved by asking back, or by finding what it lacks.
    """
    schema = setting.schema(task.tool)
    match [call for call in calls if not may_call_freely(task, call.name)]:
        case [] if task.incomplete:
            return bool(_ASKING.search(answer))
        case [Call(name=task.tool, arguments=dict(written))]:
            call = converted_call(tool_call("", task.tool, json.dumps(written)), schema)
            arguments = loads_exact(call["function"]["arguments"])
            found = _found(task, setting, calls, arguments) if task.incomplete else {}
            is_same = _essence(arguments, schema) == _essence(task.arguments | found, schema)
            return is_same and ArgumentSchema(schema).accepts(arguments)
    return False


def _hint(task: WrittenTask, setting: Setting) -> str:
    """Without these, an agent that always guessed would never learn to ask, nor one that always asked to call."""
    if not task.incomplete:
        return f"Nothing is missing. Call {task.tool} with {json.dumps(task.arguments, ensure_ascii=False)}."
    return f"The request does not give the {' and '.join(setting.lacking(task))}. Do not call a tool. Ask me for it."


def _found(task: WrittenTask, setting: Setting, calls: Sequence[Call], arguments: Json) -> Json:
    """The arguments that the request left out, and that the system prompt or an earlier result gave."""
    earlier = list(takewhile(lambda call: call.name != task.tool, calls))

    def is_given(value: str) -> bool:
        # A result repeats its call's values, even those that the agent made up.
        results = (c.result for c in earlier if not mentions(json.dumps(c.arguments, ensure_ascii=False), value))
        return any(mentions(text, value) for text in (*map(text_of, setting.system), *results))

    unstated = {name: value for name, value in arguments.items() if name not in task.arguments}
    return {name: value for name, value in unstated.items() if str(value).strip() and is_given(str(value))}


def _essence(arguments: Json, schema: Json) -> str:
    """Ignores letter case, a closing full stop, and arguments that are null or at their defaults."""
    defaults = {name: each.get("default") for name, each in properties_of(schema).items()}
    kept = {name: value for name, value in arguments.items() if value not in (None, defaults.get(name))}
    for path in leaves(kept):
        if isinstance(value := value_at(kept, path), str):
            kept = with_value(kept, path, value.casefold().strip().removesuffix("."))
    return call_key("", kept)


def load_written_set(config: Config, store: Store, agent: str) -> TaskSet:
    """For the gate and `pawl eval`: the tasks that were written from the tools alone, and so owe nothing to a user."""
    setting, details = Setting.of_agent(config, store, agent), PersonalDetails(config.privacy)
    tasks = [(each, setting) for each in store.own_work.tasks(agent) if not each.interaction and setting.fits(each)]
    environment = WrittenTasks(tasks, details, Recordings([], details))
    environment.max_steps = config.agents[agent].max_steps
    return make_task_set(WRITTEN, environment, practice_copies(config, agent))
