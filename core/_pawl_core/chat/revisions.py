"""Rewrites steps that were logged under an earlier system prompt or tool list to use the current ones."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, lru_cache
from hashlib import blake2b

import orjson

from _pawl_core.chat.json_schema import ArgumentSchema
from _pawl_core.records import Interaction, Json, Step


def revision_of(definition: Json) -> str:
    """Hashes an agent's definition, ignoring the order of its tools."""
    ordered = definition | {"tools": sorted(definition["tools"], key=tool_name)}
    return blake2b(orjson.dumps(ordered, option=orjson.OPT_SORT_KEYS), digest_size=6).hexdigest()


def tool_name(tool: Json) -> str:
    return str(tool["function"]["name"])


class _Revision:
    def __init__(self, definition: Json) -> None:
        self.system = definition["system"] or ""
        self.tools = {tool_name(each): each for each in definition["tools"]}
        self.searches = "tool_search" in definition

    def owns(self, tool: Json) -> bool:
        """Whether the tool is the agent's own. A client's tool may have the same name, so this compares it all."""
        own = self.tools.get(tool_name(tool))
        return own is not None and _alike(_strict(own), _strict(tool))


class RevisionUpdater:
    """Updates logged steps to `revision`. Only the agent's part of a prompt changes, never the client's."""

    def __init__(self, revision: str, definition_of: Callable[[str], Json | None]) -> None:
        self.revision = revision
        self._known = cache(lambda each: _Revision(found) if (found := definition_of(each)) else None)

    def interaction(self, logged: Interaction) -> Interaction:
        return replace(logged, steps=list(map(self.step, logged.steps)))

    def step(self, logged: Step) -> Step:
        """If the prompt changes, the step keeps its sampled tokens and loses its `prompt_token_ids`."""
        if logged.purpose != "act" or not (change := self._change(logged.revision)):
            return logged
        messages, tools = _with_system(logged.messages, *change), _with_tools(logged.tools, *change)
        if (messages, tools) == (logged.messages, logged.tools):
            return logged
        return replace(logged, revision=self.revision, messages=messages, tools=tools, prompt_token_ids=[])

    def why_invalid(self, revision: str, functions: Iterable[Json]) -> str | None:
        """Says why one of these tool calls, valid under `revision`, is invalid now. Returns None if all still fit."""
        if not (change := self._change(revision)):
            return None
        before, current = change
        for function in functions:
            old, new = (each.tools.get(function["name"]) for each in (before, current))
            if old and not new:
                return f"it calls {function['name']}, which the agent no longer has"
            if old and new and old != new and _fits(function, old) and not _fits(function, new):
                return f"its call of {function['name']} no longer fits that tool's schema"
        return None

    def _change(self, revision: str) -> tuple[_Revision, _Revision] | None:
        if revision == self.revision:
            return None
        before, current = self._known(revision), self._known(self.revision)
        return (before, current) if before and current else None


def _with_system(messages: list[Json], before: _Revision, current: _Revision) -> list[Json]:
    if before.system == current.system:
        return messages
    has_system = messages[0]["role"] == "system" and isinstance(messages[0]["content"], str)
    clients = messages[0]["content"] if has_system else ""
    lines, own = clients.split("\n"), before.system.count("\n") + 1
    if before.system and _alike("\n".join(lines[:own]), before.system) and not any(lines[own : own + 1]):
        clients = "\n".join(lines[own + 1 :])
    system = "\n\n".join(filter(None, [current.system, clients]))
    return [{"role": "system", "content": system}] * bool(system) + messages[has_system:]


def _with_tools(shown: list[Json], before: _Revision, current: _Revision) -> list[Json]:
    """A step that was shown only some of the agent's tools, as after a tool search, gets no others."""
    own = {tool_name(each): each for each in shown if before.owns(each)}
    clients = [each for each in shown if tool_name(each) not in own]
    taken = set(map(tool_name, clients))
    saw_all = before.tools.keys() <= {*own, *taken} and not (before.searches or current.searches)
    tools = [
        current.tools[name] for name in (current.tools if saw_all else own) if name in current.tools.keys() - taken
    ]
    is_strict = any(each["function"].get("strict") for each in own.values())
    updated = [*(map(_strict, tools) if is_strict else tools), *clients]
    return shown if _alike(updated, shown) and _are_unchanged(own, before, current) else updated


def _are_unchanged(names: Iterable[str], before: _Revision, current: _Revision) -> bool:
    return all(before.tools[name] == current.tools.get(name) for name in names)


def _strict(tool: Json) -> Json:
    return tool | {"function": tool["function"] | {"strict": True}}


def _alike(first: object, second: object) -> bool:
    """Ignores spaces, since a step's prompt has one in each control token of the model that it was logged under."""
    texts = (orjson.dumps(each, option=orjson.OPT_SORT_KEYS).replace(b" ", b"") for each in (first, second))
    return first == second or len(set(texts)) == 1


def _fits(function: Json, tool: Json) -> bool:
    return _accepts(orjson.dumps(tool["function"].get("parameters") or {}), function["arguments"] or "{}")


# This is cached because a gateway checks every lesson, every second.
@lru_cache(maxsize=4096)
def _accepts(schema: bytes, arguments: str) -> bool:
    try:
        return ArgumentSchema(orjson.loads(schema)).accepts(orjson.loads(arguments))
    except orjson.JSONDecodeError:
        return False
