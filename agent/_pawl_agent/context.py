"""Keeps a conversation inside the model's context, by having the model summarise its older part (SUPO).

The gateway has no tokenizer. It estimates from the engine's counts for earlier steps, and from its refusals.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from hashlib import blake2b

import orjson
from msgspec import Struct

from _pawl_core import ApiError, Json, Step, latest_screenshots, without_thought
from _pawl_core.formats import MAX_THOUGHT_TOKENS, ModelFormat

# Each context length of history costs an engine call or two to summarise, so a longer history is refused at once.
MAX_WINDOWS_AT_ONCE = 32

_FIRST_GUESS_BYTES_PER_TOKEN = 4.0
_IMAGE_BYTES = 2000
_MAX_SUMMARY_TOKENS = 1024
_MIN_SLICE_CHARACTERS = 64
_OVERFLOW = re.compile(r"(?i)maximum (?:context|model) length(?: is| of)? (\d+)|context[ _](?:length|window)")

_SUMMARY_PROMPT = (
    "Notes so far:\n{notes}\n\nThe conversation goes on:\n{text}\n\n"
    "Write the notes again, so that they cover all of this. Keep every name, number, decision, tool result and open "
    "request that may matter later. Reply with the notes alone."
)
_SUMMARY_PREFIX = "[Notes on the earlier conversation, and on what has been done so far]\n{notes}\n[End of notes]\n\n"

# Calls the model with a prompt and a limit on tokens.
_Generate = Callable[[str, int], Awaitable[Step]]


class Summaries(Struct, frozen=True):
    """What a turn needs in order to write summaries, and to find earlier ones."""

    context_tokens: int
    # False until an engine has reported its context length. Nothing is then summarised unless it refuses a prompt.
    limit_is_known: bool
    # Identifies the conversation's owner. A summary is reused only for the same owner and the same messages.
    owner: bytes
    look_up: Callable[[list[str]], dict[str, str]]
    # The tokens of the conversation as the last turn left it, and how many messages have come since.
    last_tokens: int = 0
    new_messages: int = 0


class ContextWindow:
    """Holds all messages of a turn. In the prompt, a summary replaces the first `_covered` of them."""

    def __init__(self, messages: list[Json], summaries: Summaries | None, model_format: ModelFormat | None) -> None:
        has_system = bool(messages) and messages[0]["role"] == "system"
        self._system, self.messages = messages[:has_system], messages[has_system:]
        self._summaries, self._format = summaries, model_format
        self._limit = summaries.context_tokens if summaries else 0
        self._bytes_per_token = _FIRST_GUESS_BYTES_PER_TOKEN
        self._covered, self._summary = 0, ""
        # The images in the prompt that gave that ratio.
        self._measured_images = 0
        self._limit_is_known = summaries is not None and summaries.limit_is_known
        self._is_measured = self._has_looked_up = self._overflowed = False

    def prompt(self) -> list[Json]:
        if not self._covered:
            return self._system + self.messages
        shown = self.messages[self._covered :]
        if not shown or shown[0]["role"] != "user":  # The cut is inside a turn, whose request stays word for word.
            shown = [each for each in self.messages[: self._covered] if each["role"] == "user"][-1:] + shown
        # The summary quotes users and tools, so it goes in a user message and gets no system prompt's authority.
        notes, content = _SUMMARY_PREFIX.format(notes=self._summary), shown[0]["content"]
        content = notes + content if isinstance(content, str) else [{"type": "text", "text": notes}, *content]
        return [*self._system, shown[0] | {"content": content}, *shown[1:]]

    def calibrate(self, step: Step) -> None:
        if self._summaries:
            self._set_ratio(step.messages + step.tools, step.usage.get("prompt_tokens", 0))

    async def fit(self, tools: list[Json], max_tokens: int | None, generate: _Generate) -> None:
        """Summarises older messages if the prompt would leave too little room for a reply of `max_tokens`."""
        if not (self._summaries and self._limit_is_known) or len(self.messages) < 2:
            return
        # A token is at least a byte, so most prompts need no closer look.
        if not self._overflowed and _size(self.prompt() + tools) < self._limit // 2:
            return
        await self._load_summary(self._summaries, tools)
        budget, shown = self._token_budget(tools, max_tokens), self.prompt()[len(self._system) :]
        # An image may take 60 tokens or 6,000, and a summary loses it. So new ones count only if the engine refuses.
        is_tight = self._overflowed or self._estimate(shown, min(_count_images(shown), self._measured_images)) > budget
        if is_tight and (cut := self._choose_cut(budget)):
            await self._summarise(cut, min(budget // 4, _MAX_SUMMARY_TOKENS), generate)
        self._overflowed = False

    def can_recover(self, error: ApiError, step: Step) -> bool:
        """Returns whether the engine refused the prompt as too long, and the next `fit` can shorten it."""
        max_tokens = step.sampling.get("max_tokens")
        if not (self._summaries and self._read_overflow(error, step)) or (max_tokens or 0) > self._limit // 2:
            return False
        self._overflowed = self._choose_cut(self._token_budget(step.tools, max_tokens)) is not None
        return self._overflowed

    def _read_overflow(self, error: ApiError, step: Step) -> bool:
        if not (found := _match_overflow(error)):
            return False
        self._limit, self._limit_is_known = int(found[1] or self._limit), True
        at_most = _size(step.messages + step.tools) / max(self._limit - (step.sampling.get("max_tokens") or 0), 1)
        self._bytes_per_token = min(self._bytes_per_token, at_most)
        return True

    def _set_ratio(self, prompt: list[Json], tokens: int) -> None:
        if tokens > self._limit // 8:  # In a short prompt, the template's own tokens would mislead.
            self._bytes_per_token, self._is_measured = _size(prompt) / tokens, True
            self._measured_images = _count_images(prompt)

    def _estimate(self, parts: list[Json], images: int | None = None) -> int:
        return round(_size(parts, images) / self._bytes_per_token)

    def _token_budget(self, tools: list[Json], max_tokens: int | None) -> int:
        for_reply = min(max(max_tokens or 0, self._limit // 5), self._limit // 2)
        return self._limit - for_reply - self._estimate(self._system + tools)

    async def _load_summary(self, summaries: Summaries, tools: list[Json]) -> None:
        if self._has_looked_up:
            return
        self._has_looked_up, digests = True, self._digests()
        # A summary may cover the last message only if that is a tool's result.
        usable = digests if self.messages[-1]["role"] == "tool" else digests[:-1]
        if known := await asyncio.to_thread(summaries.look_up, usable):
            self._covered = max(at for at, digest in enumerate(digests, 1) if digest in known)
            self._summary, self._overflowed = known[digests[self._covered - 1]].strip(), False
        if not self._is_measured and summaries.new_messages:
            self._set_ratio(self.prompt()[: -summaries.new_messages] + tools, summaries.last_tokens)

    def _digests(self) -> list[str]:
        """Returns a hash of each prefix of the messages: the first one, the first two, and so on."""
        assert self._summaries
        running, digests = blake2b(self._summaries.owner, digest_size=16), []
        # A later turn has no thoughts in its history, and other screenshots.
        for message in latest_screenshots(self.messages, 0):
            running.update(orjson.dumps(without_thought(message)))
            digests.append(running.hexdigest())
        return digests

    def _choose_cut(self, budget: int) -> int | None:
        """Returns how many messages to summarise. The rest fit a third of the budget, and calls keep their results."""
        messages = self.messages
        request = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=None)
        if request is None or budget < self._limit // 8 or self._estimate([messages[request]]) > self._limit:
            return None
        cuts = {at for at in range(1, request + 1) if messages[at]["role"] == "user"}
        if messages[-1]["role"] == "tool":
            cuts |= {at for at in range(request + 2, len(messages)) if messages[at]["role"] == "assistant"}
            cuts.add(len(messages))
        chosen, kept = None, 0
        for at in range(len(messages), self._covered, -1):
            kept += self._estimate(messages[at : at + 1])
            if at in cuts and (chosen is None or kept <= budget // 3):
                chosen = at
        return chosen

    async def _summarise(self, cut: int, length: int, generate: _Generate) -> None:
        older = self.messages[self._covered : cut]
        if self._estimate(older, images=0) > MAX_WINDOWS_AT_ONCE * self._limit:
            limit = f"{MAX_WINDOWS_AT_ONCE} times the model's maximum context length of {self._limit} tokens"
            message = f"The conversation has over {limit} still to be summarised. Shorten the messages."
            raise ApiError(400, message, code="context_length_exceeded", param="messages")
        text, notes, done, share = "\n".join(map(_as_line, older)), self._summary, 0, 0.8
        characters_per_byte = len(text) / len(text.encode())
        thinks = self._format is not None and self._format.always_thinks
        while done < len(text):
            max_tokens = length + thinks * min(self._limit // 3, MAX_THOUGHT_TOKENS)
            free = (self._limit - max_tokens) * self._bytes_per_token - len((_SUMMARY_PROMPT + notes).encode())
            size = max(int(free * characters_per_byte * share), _MIN_SLICE_CHARACTERS)
            prompt = _SUMMARY_PROMPT.format(notes=notes or "(none)", text=text[done : done + size])
            try:
                step = await generate(prompt, max_tokens)
            except ApiError as error:
                if size == _MIN_SLICE_CHARACTERS or not _match_overflow(error):
                    raise
                share /= 2
                continue
            self.calibrate(step)
            if step.reasoning and step.finish_reason == "length" and not thinks:  # Nothing had said that it would.
                thinks = True
                continue
            notes, done = step.content.strip() or notes, done + size
        if notes == step.content.strip():
            step.covers = self._digests()[cut - 1]
        self._covered, self._summary = cut, notes


def estimate_tokens(parts: list[Json]) -> int:
    """Takes messages and tools."""
    return round(_size(parts) / _FIRST_GUESS_BYTES_PER_TOKEN)


def is_overflow(error: ApiError) -> bool:
    return bool(_match_overflow(error))


def _match_overflow(error: ApiError) -> re.Match[str] | None:
    return _OVERFLOW.search(f"{error} {error.code}") if error.status == 400 else None


def _text(message: Json) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "[an image]") for part in content)


def _as_line(message: Json) -> str:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [f"(calls {function['name']} with {function['arguments']})" for function in functions]
    return f"{message['role']}: {' '.join([_text(message), *calls]).strip()}"


def _size(parts: list[Json], images: int | None = None) -> int:
    """Returns the bytes of messages and tools. An image counts as a fixed size, as its bytes do not predict tokens.

    `images` is how many of them to count, if not all.
    """
    texts = (_text(part).encode() if isinstance(part.get("content"), list) else orjson.dumps(part) for part in parts)
    return sum(map(len, texts)) + _IMAGE_BYTES * (_count_images(parts) if images is None else images)


def _count_images(parts: list[Json]) -> int:
    contents = (part["content"] for part in parts if isinstance(part.get("content"), list))
    return sum("text" not in each for content in contents for each in content)
