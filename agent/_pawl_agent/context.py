"""Keeps a conversation inside the model's context, by having the model summarise its older part (SUPO).

The gateway has no tokenizer. It estimates from the engine's counts for earlier steps, and from its refusals.
"""

import re
from collections.abc import Awaitable, Callable
from hashlib import blake2b

import orjson
from msgspec import Struct

from _pawl_core import ApiError, Json, Step

# Each costs an engine call or two, so a longer history is refused at once.
MAX_WINDOWS_AT_ONCE = 32

_FIRST_GUESS_BYTES_PER_TOKEN = 4.0
_IMAGE_BYTES = 2000
_MAX_SUMMARY_TOKENS = 1024
_LEAST_SLICE = 64
_OVERFLOW = re.compile(r"(?i)maximum (?:context|model) length(?: is| of)? (\d+)|context[ _](?:length|window)")

_ASK = (
    "Notes so far:\n{notes}\n\nThe conversation goes on:\n{text}\n\n"
    "Write the notes again, so that they cover all of this. Keep every name, number, decision, tool result and open "
    "request that may matter later. Reply with the notes alone."
)
_TELL = "[Notes on the earlier conversation, and on what has been done so far]\n{notes}\n[End of notes]\n\n"


class Summaries(Struct, frozen=True):
    """What a turn needs in order to summarise."""

    tokens: int
    # False: no engine has said how many it takes, so nothing is summarised until one refuses a prompt.
    is_sure: bool
    # Whose conversation it is. A summary is found again only for the same owner and the same messages.
    owner: bytes
    recall: Callable[[list[str]], Awaitable[dict[str, str]]]
    # The tokens of the conversation as the last turn left it, and how many messages have come since.
    last_tokens: int = 0
    new_messages: int = 0


class ContextWindow:
    """The messages of a turn, and the part of them that its next prompt shows."""

    def __init__(self, messages: list[Json], memory: Summaries | None) -> None:
        has_system = bool(messages) and messages[0]["role"] == "system"
        self._system, self.messages = messages[:has_system], messages[has_system:]
        self._memory = memory
        self._tokens = memory.tokens if memory else 0
        self._bytes_per_token = _FIRST_GUESS_BYTES_PER_TOKEN
        self._covered, self._notes = 0, ""
        self._is_sure = memory is not None and memory.is_sure
        self._is_measured = self._recalled = self._overflowed = False

    def view(self) -> list[Json]:
        if not self._covered:
            return self._system + self.messages
        shown = self.messages[self._covered :]
        if not shown or shown[0]["role"] != "user":  # The cut is inside a turn, whose request stays word for word.
            shown = [each for each in self.messages[: self._covered] if each["role"] == "user"][-1:] + shown
        # In the user's message, not the system's: the notes quote users and tools, and deserve no more trust.
        notes, content = _TELL.format(notes=self._notes), shown[0]["content"]
        content = notes + content if isinstance(content, str) else [{"type": "text", "text": notes}, *content]
        return [*self._system, shown[0] | {"content": content}, *shown[1:]]

    def measure(self, step: Step) -> None:
        if self._memory:
            self._calibrate(_size(step.messages + step.tools), step.usage.get("prompt_tokens", 0))

    async def fit(self, tools: list[Json], reply: int | None, write: Callable[[str, int], Awaitable[Step]]) -> None:
        """Summarises, if the prompt would leave too little room for a reply of so many tokens."""
        if not (self._memory and self._is_sure) or len(self.messages) < 2:
            return
        # A token is at least a byte, so most prompts need no closer look.
        if not self._overflowed and _size(self.view() + tools) < self._tokens // 2:
            return
        await self._recall(self._memory, tools)
        room = self._room(tools, reply)
        is_tight = self._overflowed or self._estimate(self.view()[len(self._system) :]) > room
        if is_tight and (cut := self._cut(room)):
            await self._summarise(cut, min(room // 4, _MAX_SUMMARY_TOKENS), write)
        self._overflowed = False

    def can_recover(self, error: ApiError, step: Step) -> bool:
        """Whether the engine found the prompt too long, and the next `fit` will shorten it."""
        reply = step.sampling.get("max_tokens")
        if not (self._memory and self._learn_from(error, step)) or (reply or 0) > self._tokens // 2:
            return False
        self._overflowed = self._cut(self._room(step.tools, reply)) is not None
        return self._overflowed

    def _learn_from(self, error: ApiError, step: Step) -> bool:
        if error.status != 400 or not (found := _OVERFLOW.search(f"{error} {error.code}")):
            return False
        self._tokens, self._is_sure = int(found[1] or self._tokens), True
        at_most = _size(step.messages + step.tools) / max(self._tokens - (step.sampling.get("max_tokens") or 0), 1)
        self._bytes_per_token = min(self._bytes_per_token, at_most)
        return True

    def _calibrate(self, size: int, tokens: int) -> None:
        if tokens > self._tokens // 8:  # In a short prompt, the template's own tokens would mislead.
            self._bytes_per_token, self._is_measured = size / tokens, True

    def _estimate(self, parts: list[Json]) -> int:
        return round(_size(parts) / self._bytes_per_token)

    def _room(self, tools: list[Json], reply: int | None) -> int:
        for_reply = min(max(reply or 0, self._tokens // 5), self._tokens // 2)
        return self._tokens - for_reply - self._estimate(self._system + tools)

    async def _recall(self, memory: Summaries, tools: list[Json]) -> None:
        if self._recalled:
            return
        self._recalled, digests = True, self._digests()
        # Never one that covers the last message, unless that is a tool's.
        if known := await memory.recall(digests if self.messages[-1]["role"] == "tool" else digests[:-1]):
            self._covered = max(at for at, digest in enumerate(digests, 1) if digest in known)
            self._notes, self._overflowed = known[digests[self._covered - 1]].strip(), False
        if not self._is_measured and memory.new_messages:
            self._calibrate(_size(self.view()[: -memory.new_messages] + tools), memory.last_tokens)

    def _digests(self) -> list[str]:
        """Of the first message, of the first two, and so on."""
        assert self._memory
        running, digests = blake2b(self._memory.owner, digest_size=16), []
        for message in self.messages:
            running.update(orjson.dumps(message))
            digests.append(running.hexdigest())
        return digests

    def _latest_request(self) -> int | None:
        return next((at for at in reversed(range(len(self.messages))) if self.messages[at]["role"] == "user"), None)

    def _cut(self, room: int) -> int | None:
        """How many messages to cover. It leaves a third of the room, and never parts a call from its result."""
        messages, request = self.messages, self._latest_request()
        if request is None or room < self._tokens // 8 or self._estimate([messages[request]]) > self._tokens:
            return None
        cuts = {at for at in range(1, request + 1) if messages[at]["role"] == "user"}
        if messages[-1]["role"] == "tool":
            cuts |= {at for at in range(request + 2, len(messages)) if messages[at]["role"] == "assistant"}
            cuts.add(len(messages))
        chosen, kept = None, 0
        for at in range(len(messages), self._covered, -1):
            kept += self._estimate(messages[at : at + 1])
            if at in cuts and (chosen is None or kept <= room // 3):
                chosen = at
        return chosen

    async def _summarise(self, cut: int, length: int, write: Callable[[str, int], Awaitable[Step]]) -> None:
        older = self.messages[self._covered : cut]
        if self._estimate(older) > MAX_WINDOWS_AT_ONCE * self._tokens:
            limit = f"{MAX_WINDOWS_AT_ONCE} times the model's maximum context length of {self._tokens} tokens"
            message = f"The conversation has over {limit} still to be summarised. Shorten the messages."
            raise ApiError(400, message, code="context_length_exceeded", param="messages")
        text, notes, done, share = "\n".join(map(_as_line, older)), self._notes, 0, 0.8
        characters_per_byte = len(text) / len(text.encode())
        while done < len(text):
            free = (self._tokens - length) * self._bytes_per_token - len((_ASK + notes).encode())
            size = max(int(free * characters_per_byte * share), _LEAST_SLICE)
            try:
                step = await write(_ASK.format(notes=notes or "(none)", text=text[done : done + size]), length)
            except ApiError as error:
                if error.status != 400 or size == _LEAST_SLICE or not _OVERFLOW.search(f"{error} {error.code}"):
                    raise
                share /= 2
                continue
            self.measure(step)
            notes, done = step.content.strip() or notes, done + size
        if notes == step.content.strip():
            step.covers = self._digests()[cut - 1]
        self._covered, self._notes = cut, notes


def _text(message: Json) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "[an image]") for part in content)


def _as_line(message: Json) -> str:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [f"(calls {function['name']} with {function['arguments']})" for function in functions]
    return f"{message['role']}: {' '.join([_text(message), *calls]).strip()}"


def _size(parts: list[Json]) -> int:
    """Bytes of messages and tools. An image's own bytes say nothing of its tokens."""
    size = 0
    for part in parts:
        if isinstance(content := part.get("content"), list):
            size += len(_text(part).encode()) + _IMAGE_BYTES * sum("text" not in each for each in content)
        else:
            size += len(orjson.dumps(part))
    return size
