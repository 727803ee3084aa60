"""Sorts the tokens of a logged step into form, choices and wording."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from functools import lru_cache
from itertools import accumulate
from typing import Any

import orjson
from tokenizers.decoders import DecodeStream

from pawl_core import _hermes as hermes
from pawl_core._chat import named_tool
from pawl_core._private import PrivacyFilter
from pawl_core._records import Json, Step
from pawl_core._schemas import ArgumentSchema, leaves
from pawl_learner._samples import Opening, Reply, UnlearnableError

_JSON_ATOM = re.compile(r'"(?:[^"\\]|\\.)*"(?P<key>\s*:)?|[^\s\[\]{},:"]+')
_PREAMBLE = re.compile(r"(?:\s*<think>.*?</think>)?\s*", re.DOTALL)
# Enough of the text after a value for its last token to come out as it would in place.
_LOOKAHEAD = 8


class Vocabulary:
    """The tokenizer, and the few tokens that the learner must know by sight."""

    def __init__(self, tokenizer: Any, stops: frozenset[int], size: int) -> None:
        self._size = size
        self.tokenizer = tokenizer
        self.backend = tokenizer.backend_tokenizer
        self.stops = stops
        self.controls = stops | set(tokenizer.added_tokens_decoder)
        self.call_opener: int = self.backend.encode(hermes.OPEN, add_special_tokens=False).ids[0]

    def knows(self, tokens: list[int]) -> bool:
        return max(tokens) < self._size

    def could_replace(self, token: int, sampled: int) -> bool:
        """Whether `token` is other wording, rather than a way to stop, to break a value or to respell `sampled`."""
        text, original = (self.backend.decode([each]).strip().lower() for each in (token, sampled))
        ends_something = token in self.controls or not text or any(mark in text for mark in '"\\{}[]<\ufffd')
        return not ends_something and text != original


def read_step(step: Step, vocabulary: Vocabulary, privacy: PrivacyFilter | None = None) -> Reply:
    """Raises UnlearnableError for a broken or empty reply, which no thumb may reinforce."""
    reader = _Reader(step.token_ids, vocabulary)
    may_call = bool(step.tools) and step.sampling.get("tool_choice") != "none"
    blocks = list(hermes.BLOCK.finditer(reader.text)) if may_call else []
    preamble = _PREAMBLE.match(reader.text)
    start = preamble.end() if preamble else 0
    if start == len(reader.text):
        raise UnlearnableError("the reply was empty")
    if len(blocks) < len(step.tool_calls):
        raise UnlearnableError("its tool calls are not in the Hermes format")
    if len(blocks) > len(step.tool_calls):
        raise UnlearnableError("a tool call was malformed or cut off")

    schemas = step.schemas
    if forced := named_tool(step.sampling.get("tool_choice")):
        schemas = {forced: schemas[forced]}
    cursor = 0
    for number, block in enumerate(blocks):
        reader.mark_wording(cursor, block.start())
        if number:
            reader.choices[reader.token_at(cursor)] |= vocabulary.stops
        reader.read_call(block, schemas)
        cursor = block.end()
    reader.mark_wording(cursor, len(reader.text))

    opening = None
    if may_call and (not blocks or blocks[0].start() == start):
        opening = Opening(reader.token_at(start), called=bool(blocks))
    spans = privacy.spans(reader.text) if privacy else ()
    private = frozenset(position for span in spans for position in reader.positions(*span))
    wording = reader.wording - reader.choices.keys() - private
    decided = {*wording, *private, *reader.choices, *([opening.position] if opening else [])}
    return Reply(
        prompt=step.prompt_token_ids,
        tokens=step.token_ids,
        form=[position for position in range(len(step.token_ids)) if position not in decided],
        choices={position: tuple(sorted(tokens)) for position, tokens in sorted(reader.choices.items())},
        wording=dict.fromkeys(sorted(wording), ()),
        opening=opening,
        calls=len(blocks),
        follows_tool=step.messages[-1]["role"] == "tool",
        private=private,
    )


@lru_cache(maxsize=256)
def _schema(serialised: bytes) -> ArgumentSchema:
    return ArgumentSchema(orjson.loads(serialised))


class _Reader:
    """Maps spans of a reply's text back to the tokens that were sampled for them."""

    def __init__(self, tokens: list[int], vocabulary: Vocabulary) -> None:
        self._tokens = tokens
        self._vocabulary = vocabulary
        stream = DecodeStream(skip_special_tokens=False)
        pieces = ["" if token in vocabulary.stops else stream.step(vocabulary.backend, token) or "" for token in tokens]
        self._ends = list(accumulate(map(len, pieces)))
        self.text = "".join(pieces)
        self.choices: defaultdict[int, set[int]] = defaultdict(set)
        self.wording: set[int] = set()

    def token_at(self, offset: int) -> int:
        """The first token that contributes to the character at `offset`; a character may take several."""
        start = self._start_of(bisect_right(self._ends, offset))
        return bisect_left(self._ends, start) + 1 if start else 0

    def _start_of(self, position: int) -> int:
        return self._ends[position - 1] if position else 0

    def positions(self, start: int, end: int) -> range:
        return range(self.token_at(start), bisect_right(self._ends, end - 1) + 1)

    def mark_wording(self, start: int, end: int) -> None:
        if self.text[start:end].strip():
            positions = self.positions(start, end)
            self.wording.update(p for p in positions if self._tokens[p] not in self._vocabulary.controls)

    def read_call(self, block: re.Match[str], schemas: dict[str, Json]) -> None:
        call = hermes.parse_call(block[1])
        values = [atom for atom in _JSON_ATOM.finditer(self.text, *block.span(1)) if not atom["key"]]
        if call is None or call.keys() - {"name", "arguments"} or len(values) != len(list(leaves(call))):
            raise UnlearnableError("a tool call was malformed or cut off")
        if call["name"] not in schemas:
            raise UnlearnableError("it called a tool that was not offered")
        schema, arguments = _schema(orjson.dumps(schemas[call["name"]])), call.get("arguments", {})
        if not schema.accepts(arguments):
            raise UnlearnableError("a tool call's arguments broke its schema")

        for value, path in zip(values, leaves(call), strict=True):
            options = list(schemas) if path == ("name",) else schema.options(arguments, path[1:])
            if options is None:
                quoted = value[0].startswith('"')
                self.mark_wording(value.start() + quoted, value.end() - quoted)
            else:
                for option in options:
                    if option != orjson.loads(value[0]):
                        self._mark_fork(block.start(), value, orjson.dumps(option).decode())

    def _mark_fork(self, call_start: int, value: re.Match[str], option: str) -> None:
        """Finds the token at which the reply would have turned off towards `option`."""
        first = self.token_at(value.start())
        text = self.text[call_start : value.start()] + option + self.text[value.end() : value.end() + _LOOKAHEAD]
        encoded = self._vocabulary.backend.encode(text, add_special_tokens=False)
        skipped = self._start_of(first) - call_start
        other = [token for token, (_, end) in zip(encoded.ids, encoded.offsets, strict=True) if end > skipped]
        for position, (sampled, token) in enumerate(zip(self._tokens[first:], other, strict=False), first):
            if sampled != token:
                self.choices[position].add(token)
                return
