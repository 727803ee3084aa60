"""Finds the interactions behind a client's message history, and restores the tool steps that it never saw."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b

import orjson

from pawl_core._records import Json
from pawl_core._store.interactions import InteractionLog, Match


@dataclass(frozen=True)
class Linked:
    messages: list[Json]
    parent: Match | None
    # The client's messages after the parent's reply.
    new_messages: list[Json]


class History:
    def __init__(self, agent: str, key: str, user: str | None, messages: list[Json]) -> None:
        self._messages = messages
        self._hash = blake2b(orjson.dumps([agent, key, user]), digest_size=16)
        # For each of the client's assistant messages, by position: a hash of everything up to and including it.
        self._replies: dict[int, str] = {}
        for position, message in enumerate(messages):
            self._hash.update(_essence(message))
            if message["role"] == "assistant":
                self._replies[position] = self._hash.hexdigest()

    def fingerprint(self, reply: Json) -> str:
        """What a later request's history will hash to, if it continues from this reply."""
        continued = self._hash.copy()
        continued.update(_essence(reply))
        return continued.hexdigest()

    async def link(self, log: InteractionLog) -> Linked:
        matches = await asyncio.to_thread(log.matches, list(self._replies.values())) if self._replies else {}
        found = {position: matches[each] for position, each in self._replies.items() if each in matches}
        messages = [
            restored
            for position, message in enumerate(self._messages)
            for restored in (found[position].transcript if position in found else [message])
        ]
        last = max(self._replies, default=-1)
        parent = found.get(last)
        return Linked(messages, parent, self._messages[last + 1 :] if parent else self._messages)


def _essence(message: Json) -> bytes:
    """A message without what clients change when they send it back: outer white space and the layout of JSON."""
    content = message.get("content") or ""
    calls = [
        (call["id"], call["function"]["name"], _canonical(call["function"]["arguments"]))
        for call in message.get("tool_calls", ())
    ]
    return orjson.dumps([message["role"], content.strip() if isinstance(content, str) else content, calls])


def _canonical(arguments: str) -> str:
    with suppress(orjson.JSONDecodeError, orjson.JSONEncodeError):
        return orjson.dumps(orjson.loads(arguments), option=orjson.OPT_SORT_KEYS).decode()
    return arguments
