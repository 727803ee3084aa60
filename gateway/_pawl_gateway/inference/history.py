"""Finds the interactions behind a client's message history, and restores the tool steps that it never saw."""

import asyncio
from contextlib import suppress
from hashlib import blake2b
from itertools import chain, groupby

import orjson
from msgspec import Struct

from _pawl_core import Json
from _pawl_gateway.inference.anchors import Anchors
from _pawl_gateway.inference.request import InferenceRequest
from _pawl_store import ConversationOwner, Conversations, HistoryKey, Match

_OF_TOOL_STEPS = frozenset(["tool_calls", "tool_call_id"])


class Linked(Struct, frozen=True):
    messages: list[Json]
    parent: Match | None
    # The client's messages after the parent's reply.
    new_messages: list[Json]
    # That of the latest reply that was found.
    conversation: str | None = None
    opted_out: bool = False


class History:
    def __init__(self, agent: str, ask: InferenceRequest, caller: str | None) -> None:
        origin = ask.origin
        self._messages, self._seen = ask.messages, ask.seen
        self.asker = ConversationOwner(agent, origin.key.name, origin.user, origin.conversation, caller)
        self.owner = orjson.dumps([agent, origin.key.name, origin.user, *filter(None, [origin.conversation])])
        self._hash = blake2b(self.owner, digest_size=16)
        self._anchors = Anchors(self.owner, is_named=bool(origin.user or origin.conversation))
        # The client's assistant messages, by position.
        self._replies: dict[int, HistoryKey] = {}
        self._claimed: set[str] = set()
        for position, message in enumerate(ask.messages):
            self._hash.update(essence := _essence(message))
            if message["role"] == "assistant":
                named = self._seen[position].interaction if position in self._seen else None
                self._replies[position] = HistoryKey(self._hash.hexdigest(), self._anchors.of_reply(essence), named)
            self._anchors.add(message, essence)

    def claim(self, reply: Json) -> tuple[str | None, str | None]:
        """The fingerprint and the anchor by which a later request will find this reply.

        Of a request's choices that say the same, only the first gets them, or none of them could be found.
        """
        continued = self._hash.copy()
        continued.update(essence := _essence(reply))
        is_new = (fingerprint := continued.hexdigest()) not in self._claimed
        self._claimed.add(fingerprint)
        return (fingerprint, self._anchors.of_reply(essence)) if is_new else (None, None)

    async def link(self, conversations: Conversations) -> Linked:
        if not (self._replies or self.asker.conversation):
            return Linked(self._messages, None, self._messages)
        return await asyncio.to_thread(self._link, conversations)

    def _link(self, conversations: Conversations) -> Linked:
        found = {at: match for at, each in self._replies.items() if (match := conversations.match(each, self.asker))}
        messages = []
        for position, message in enumerate(self._messages):
            known = [source[position].transcript for source in (found, self._seen) if position in source]
            messages += next(filter(None, known), [message])
        last = max(self._replies, default=0)
        parent, unmatched = found.get(last), [each for at, each in self._replies.items() if at not in found]
        return Linked(
            messages,
            parent,
            self._messages[last + 1 :] if parent else self._messages,
            found[max(found)].conversation if found else None,
            any(each.opted_out for each in found.values()) or conversations.opted_out(self.asker, unmatched),
        )


def has_tool_steps(messages: list[Json]) -> bool:
    return not _OF_TOOL_STEPS.isdisjoint(chain.from_iterable(messages))


def in_call_order(messages: list[Json]) -> list[Json]:
    """Most templates show no ids, so a model can tell results apart only by their order."""
    ordered: list[Json] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results and ordered:
            places = {call["id"]: at for at, call in enumerate(ordered[-1].get("tool_calls", ()))}
            ordered += sorted(group, key=lambda result: places.get(result["tool_call_id"], len(places)))
        else:
            ordered += group
    return ordered


def _essence(message: Json) -> bytes:
    """A message without what clients change when they send it back: outer white space and the layout of JSON."""
    content = message.get("content") or ""
    calls = list(map(_essence_of_call, message["tool_calls"])) if "tool_calls" in message else []
    return orjson.dumps([message["role"], content.strip() if isinstance(content, str) else content, calls])


def _essence_of_call(call: Json) -> tuple[str, str, str]:
    return call["id"], call["function"]["name"], canonical(call["function"]["arguments"])


def canonical(arguments: str) -> str:
    with suppress(orjson.JSONDecodeError, orjson.JSONEncodeError):
        return orjson.dumps(orjson.loads(arguments), option=orjson.OPT_SORT_KEYS).decode()
    return arguments
