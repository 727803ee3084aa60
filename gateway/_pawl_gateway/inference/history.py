"""Finds the interactions behind a client's message history, and restores the tool steps that it never saw."""

import asyncio
import re
from contextlib import suppress
from functools import lru_cache
from hashlib import blake2b
from itertools import chain, groupby

import orjson

from _pawl_core import Json, screenshot_urls, text_of
from _pawl_gateway.inference.request import InferenceRequest
from _pawl_store import ConversationOwner, Conversations, HistoryKey, Match

_TOOL_FIELDS = frozenset(["tool_calls", "tool_call_id"])
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_DATE_OR_TIME = re.compile(
    rf"\b(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?T?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|{_MONTH} {_DAY}\b|{_DAY} {_MONTH}"
    r"|(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day)|\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm]\b)?"
)
# The search for dates blocks other requests, for about a tenth of a second a megabyte.
_SEARCHED_CHARACTERS = 200_000


class History:
    def __init__(self, agent: str, request: InferenceRequest, caller: str | None) -> None:
        sender = request.sender
        self.owner = ConversationOwner(agent, sender.key.name, sender.user, sender.conversation, caller)
        self.owner_key = orjson.dumps([agent, sender.key.name, sender.user, *filter(None, [sender.conversation])])
        # `link` sets these. `messages` gains the server's tool steps. `new_messages` follow the parent's reply.
        self.messages = self.new_messages = request.messages
        self.parent: Match | None = None
        self.conversation: str | None = None
        self.opted_out = False
        # The restored messages that a hosted model wrote, each with the same as its provider sent it.
        self.originals: list[tuple[Json, Json]] = []

        self._client_replies = request.client_replies
        self._normalise = _without_arguments if request.rewrites_arguments else _normalise
        self._hash = blake2b(self.owner_key, digest_size=16)
        self._anchors = _Anchors(self.owner_key, is_named=bool(sender.user or sender.conversation))
        self._fingerprints: set[str] = set()
        # How to look up each of the client's assistant messages, by its position.
        self._keys: dict[int, HistoryKey] = {}
        for at, message in enumerate(request.messages):
            self._hash.update(normalised := self._normalise(message))
            if message["role"] == "assistant":
                named = self._client_replies[at].interaction if at in self._client_replies else None
                self._keys[at] = HistoryKey(self._hash.hexdigest(), self._anchors.of_reply(message, normalised), named)
            self._anchors.add(message, normalised)

    async def link(self, conversations: Conversations, screenshots: int) -> None:
        """Of the images in the restored tool steps, only the latest `screenshots` are read."""
        if self._keys or self.owner.conversation:
            await asyncio.to_thread(self._link, conversations, screenshots)

    def _link(self, conversations: Conversations, screenshots: int) -> None:
        found: dict[int, Match] = {}
        for at, key in reversed(self._keys.items()):
            if match := conversations.match(key, self.owner, screenshots):
                found[at], screenshots = match, max(screenshots - len(screenshot_urls(match.transcript)), 0)
        if parent := found.get(last := max(self._keys, default=0)):
            self.parent, self.new_messages = parent, self.messages[last + 1 :]
        restored = []
        for at, message in enumerate(self.messages):
            known = [source[at].transcript for source in (found, self._client_replies) if at in source]
            restored += next(filter(None, known), [message])
        self.messages, self.conversation = restored, found[max(found)].conversation if found else None
        self.originals = [pair for at in sorted(found) for pair in found[at].originals]
        missing = [key for at, key in self._keys.items() if at not in found]
        self.opted_out = any(each.opted_out for each in found.values())
        self.opted_out = self.opted_out or conversations.opted_out(self.owner, missing, self.messages)

    def hash_reply(self, reply: Json) -> tuple[str | None, str | None]:
        """Returns the fingerprint and the anchor by which a later request will find this reply.

        If several choices say the same, only the first gets them, since an ambiguous match would find none.
        """
        continued = self._hash.copy()
        continued.update(normalised := self._normalise(reply))
        is_new = (fingerprint := continued.hexdigest()) not in self._fingerprints
        self._fingerprints.add(fingerprint)
        return (fingerprint, self._anchors.of_reply(reply, normalised)) if is_new else (None, None)


class _Anchors:
    """Computes anchors: looser hashes of a reply than its fingerprint, which survive edits to the history.

    If the request names a user or a conversation, an anchor covers only a reply and the message before it. Otherwise it
    covers everything but dates and times in system messages, since the rest may be all that identifies the user.
    """

    def __init__(self, owner: bytes, *, is_named: bool) -> None:
        self._is_named = is_named
        self._start = blake2b(owner, digest_size=16, person=b"anchor")
        self._hash = self._start.copy()
        self._is_needed = is_named
        self._searched = 0

    def add(self, message: Json, normalised: bytes) -> None:
        if not self._is_named:
            if message["role"] == "system":
                text, room = text_of(message), max(_SEARCHED_CHARACTERS - self._searched, 0)
                masked, count = _mask_dates(text[:room])
                masked, self._searched = masked + text[room:], self._searched + len(text)
                normalised, self._is_needed = f"{len(masked)} {masked}".encode(), self._is_needed or count > 0
            self._hash.update(normalised)
        elif message["role"] != "system":
            self._hash = self._start.copy()
            self._hash.update(normalised)

    def of_reply(self, reply: Json, normalised: bytes) -> str | None:
        """Returns the anchor of a reply to the messages so far, or None if it would add nothing to the fingerprint."""
        if reply.get("tool_calls"):
            # Its calls identify it. Some clients drop the text beside them, or join its parts in their own way.
            normalised = orjson.dumps(orjson.loads(normalised)[-1])
        elif not self._is_needed:
            return None
        continued = self._hash.copy()
        continued.update(normalised)
        return continued.hexdigest()


@lru_cache(maxsize=32)
def _mask_dates(system_prompt: str) -> tuple[str, int]:
    """Also returns how many it masked. It is cached because most of an app's requests repeat one system prompt."""
    return _DATE_OR_TIME.subn("\0", system_prompt)


def has_tool_steps(messages: list[Json]) -> bool:
    return not _TOOL_FIELDS.isdisjoint(chain.from_iterable(messages))


def in_call_order(messages: list[Json]) -> list[Json]:
    """Sorts tool results as their calls were. Most templates show no ids, so a model relies on the order."""
    ordered: list[Json] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results and ordered:
            places = {call["id"]: at for at, call in enumerate(ordered[-1].get("tool_calls", ()))}
            ordered += sorted(group, key=lambda result: places.get(result["tool_call_id"], len(places)))
        else:
            ordered += group
    return ordered


def _normalise(message: Json) -> bytes:
    """Serialises a message without what clients change when they send it back: outer white space and JSON layout."""
    content = message.get("content") or ""
    calls = list(map(_normalise_call, message["tool_calls"])) if "tool_calls" in message else []
    return orjson.dumps([message["role"], content.strip() if isinstance(content, str) else content, calls])


def _without_arguments(message: Json) -> bytes:
    calls = [call | {"function": call["function"] | {"arguments": "{}"}} for call in message.get("tool_calls", ())]
    return _normalise(message | {"tool_calls": calls})


def _normalise_call(call: Json) -> tuple[str, str, str]:
    return call["id"], call["function"]["name"], canonical_json(call["function"]["arguments"])


def canonical_json(arguments: str) -> str:
    with suppress(orjson.JSONDecodeError, orjson.JSONEncodeError):
        return orjson.dumps(orjson.loads(arguments), option=orjson.OPT_SORT_KEYS).decode()
    return arguments
