"""Sorts the tokens of a logged step into form, choices and wording."""

from collections import defaultdict
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeAlias

import orjson

from _pawl_core import Json, JsonPath, Step
from _pawl_core.chat import ArgumentSchema, leaves, named_tool, value_at, with_value
from _pawl_core.formats import Edit, WrittenCall, WrittenReply
from _pawl_core.privacy import PrivacyFilter
from _pawl_learner.model.vocabulary import Vocabulary
from _pawl_learner.samples.mentions import Mentions, named_in
from _pawl_learner.samples.provenance import Unshared
from _pawl_learner.samples.token_text import TokenText
from _pawl_learner.types import Completion, Mismatch, Opening, Slot, UnlearnableError

_STRING, _NUMBER = Slot("string"), Slot("number")
# The most that is trained of an answer, or of a thought. Each token costs a row of logits as wide as the vocabulary.
MAX_TRAINED_TOKENS = 1024

Privacy: TypeAlias = PrivacyFilter | Unshared


def read_step(step: Step, vocabulary: Vocabulary, privacy: Privacy | None = None, comment: str = "") -> Completion:
    """Gives each token its role. Raises UnlearnableError for a broken or empty reply, which no thumb may reinforce."""
    if vocabulary.format.unreadable:
        raise UnlearnableError(f"Pawl cannot read this model's replies: {vocabulary.format.unreadable}")
    thought = thought_length(step, vocabulary)
    tokens = step.token_ids[thought:]
    reader = _Reader(tokens, vocabulary)
    may_call = bool(step.tools) and step.sampling.get("tool_choice") != "none"
    reply = vocabulary.format.read(reader.text, step.schemas if may_call else None)
    _check(reply, step)

    schemas, calls = step.schemas, reply.calls
    if forced := named_tool(step.sampling.get("tool_choice")):
        schemas = {forced: schemas[forced]}
    for start, end in reply.prose:
        reader.mark_wording(start, len(reader.text) - len(reader.text[end:].lstrip()), Slot("prose"))
    if calls:
        mentions = Mentions(step.messages)
        for call in calls:
            reader.read_call(call, schemas, mentions)
    if reply.syntax:
        # Each call but the last could have ended the reply.
        endings = set(vocabulary.encode(reply.syntax.last.strip())[:1] or vocabulary.stops)
        for call in calls[:-1]:
            reader.choices[reader.token_at(call.end)] |= endings

    opening = None
    if may_call and (not calls or calls[0].start <= reply.start):
        shared = vocabulary.fork(reply.syntax)[0] if reply.syntax else vocabulary.answer_fork
        position = min(reader.token_at(reply.start) + shared, len(tokens) - 1)
        # Where a call is bare JSON, an answer in JSON begins as one does.
        if calls or tokens[position] != vocabulary.call_opener:
            opening = Opening(position, called=bool(calls))
    spans = privacy.spans(reader.text) if privacy else ()
    private = {position for span in spans for position in reader.positions(*span)}
    not_form = {*reader.wording, *private, *reader.choices, *([opening.position] if opening else [])}
    return Completion(
        prompt=step.prompt_token_ids + step.token_ids[:thought],
        tokens=tokens,
        form=[position for position in range(len(tokens)) if position not in not_form],
        choices={position: tuple(sorted(tokens)) for position, tokens in sorted(reader.choices.items())},
        wording={position: slot for position, slot in sorted(reader.wording.items()) if position not in private},
        opening=opening,
        blameless=frozenset(reader.blameless - reader.wording.keys()),
        mismatches=reader.mismatches,
        criticised=reader.criticised_by(comment) if comment else (),
        calls=len(calls),
        logprobs=step.logprobs[thought:],
        follows_tool=step.messages[-1]["role"] == "tool",
    )


def read_thought(prompt: list[int], tokens: list[int], vocabulary: Vocabulary, privacy: Privacy) -> list[Completion]:
    """A thought to train on, without what is private. Of a long one, only its start and its end get logits."""
    reader = TokenText(tokens, vocabulary)
    private = {position for span in privacy.spans(reader.text) for position in reader.positions(*span)}
    half = MAX_TRAINED_TOKENS // 2
    parts = [(0, len(tokens))] if len(tokens) <= 2 * half else [(0, half), (len(tokens) - half, len(tokens))]
    return [
        Completion(
            prompt + tokens[:start], tokens[start:end], [at - start for at in range(start, end) if at not in private]
        )
        for start, end in parts
    ]


def thought_length(step: Step, vocabulary: Vocabulary) -> int:
    """The number of sampled tokens before the answer or the calls, or 0 if the reply has no thought."""
    if vocabulary.format.thought is None:
        return 0
    reader = TokenText(step.token_ids, vocabulary)
    reply = vocabulary.format.read(reader.text, None, in_thought=vocabulary.opens_thought(step.prompt_token_ids))
    if reply.ends_in_thought:
        raise UnlearnableError("the reply ended inside its thought")
    return reader.token_at(reply.start) if reader.text[: reply.start].strip() else 0


def _check(reply: WrittenReply, step: Step) -> None:
    if not (reply.calls or reply.content.strip()):
        raise UnlearnableError("the reply was empty")
    if reply.has_malformed_call or any(call.has_extras for call in reply.calls):
        raise UnlearnableError("a tool call was malformed or cut off")
    if len(reply.calls) < len(step.tool_calls):
        raise UnlearnableError("its tool calls are not written as the model's chat template writes them")
    if len(reply.calls) > len(step.tool_calls):
        raise UnlearnableError("the engine did not pass on a tool call that the model wrote")


def argument_schema(parameters: Json) -> ArgumentSchema:
    """Cached, since a run reads hundreds of calls to the same few tools."""
    return _schema(orjson.dumps(parameters))


@lru_cache(maxsize=256)
def _schema(serialised: bytes) -> ArgumentSchema:
    return ArgumentSchema(orjson.loads(serialised))


class _Reader(TokenText):
    """Collects the roles of a reply's tokens."""

    def __init__(self, tokens: list[int], vocabulary: Vocabulary) -> None:
        super().__init__(tokens, vocabulary)
        self.choices: defaultdict[int, set[int]] = defaultdict(set)
        self.wording: dict[int, Slot] = {}
        self.blameless: set[int] = set()
        self.mismatches: dict[int, Mismatch] = {}
        # By name: the positions that chose a tool, and those that gave an argument its value, or gave or left it out.
        self._of_tool: defaultdict[str, set[int]] = defaultdict(set)
        self._of_argument: defaultdict[str, set[int]] = defaultdict(set)

    def criticised_by(self, comment: str) -> list[frozenset[int]]:
        """A comment that names an argument may name its tool too, only to say which call it means."""
        for positions in (self._of_argument, self._of_tool):
            if named := named_in(comment, positions):
                return [frozenset(positions[name]) for name in sorted(named)]
        return []

    def mark_wording(self, start: int, end: int, slot: Slot) -> None:
        """Marks a span as free text, and with it the token that ends it, since going on was that one's alternative."""
        if not (words := self.text[start:end].lstrip()):
            return
        first, ending = self.token_at(end - len(words)), self.token_at(end)
        # A token that holds an opening quote as well could only be replaced by another such.
        skipped = slot.kind == "string" and self._start_of(first) < start
        for position in range(first + skipped, ending):
            if self._tokens[position] not in self._vocabulary.controls:
                self.wording[position] = replace(slot, may_end=position > first)
        if first < ending < len(self._tokens):
            self.wording[ending] = slot

    def read_call(self, call: WrittenCall, schemas: dict[str, Json], mentions: Mentions) -> None:
        if call.name not in schemas:
            raise UnlearnableError("it called a tool that was not offered")
        schema = argument_schema(schemas[call.name])
        if not schema.accepts(call.arguments):
            raise UnlearnableError("a tool call's arguments broke its schema")
        for name in schemas.keys() - {call.name}:
            self._of_tool[call.name] |= self._mark_fork(call.with_name(name))
        for path in leaves(call.arguments):
            value = value_at(call.arguments, path)
            if span := call.spans.get(path):
                for key in path:
                    if isinstance(key, str):
                        self._of_argument[key].update(self.positions(span.inner[0], span.inner[1] + 1))
            if (options := schema.options(call.arguments, path)) is not None:
                others = [each for each in options if each != value]
                closer = [] if mentions.values_among([value]) else mentions.values_among(others, [call.arguments])
                for option in others:
                    self._mark_fork(call.with_value(path, option), Mismatch.OTHER_OPTION if option in closer else None)
            elif value == "":  # It has no words, and as form it would be reinforced by a thumbs-down.
                self._mark_fork(call.with_value(path, "a"))
            elif value is not None:
                span, kind = call.spans[path], _STRING if isinstance(value, str) else _NUMBER
                self.mark_wording(*span.inner, replace(kind, closer=span.closer))
        if call.spans:
            self._read_members(call, schema, (), mentions)

    def _read_members(self, call: WrittenCall, schema: ArgumentSchema, path: JsonPath, mentions: Mentions) -> None:
        """Marks the valid ways to give more or fewer arguments, or items of a list. Another order is none."""
        holder = value_at(call.arguments, path)
        if not isinstance(holder, dict | list):
            return
        is_list = isinstance(holder, list)
        members: list[Any] = list(range(len(holder)) if is_list else holder)

        def valid_with(kept: list[Any]) -> bool:
            changed = [holder[each] for each in kept] if is_list else {each: holder[each] for each in kept}
            return schema.accepts(with_value(call.arguments, path, changed))

        declared = [] if is_list else schema.declared_keys(call.arguments, path)
        given = holder if isinstance(holder, dict) else {}
        values = {
            key: [given[key]] if key in given else schema.listed(call.arguments, (*path, key)) for key in declared
        }
        absent, mentioned = [key for key in declared if key not in given], mentions.keys_among(values, given)
        omitted, unmentioned = mentioned - given.keys(), (given.keys() & values.keys()) - mentioned
        for at, member in enumerate(members):
            self._read_members(call, schema, here := (*path, member), mentions)
            if declared and member not in declared:  # As form, a made-up key would be reinforced by a thumbs-down.
                self.mark_wording(*call.spans[here].key, _STRING)
            is_optional = not is_list and valid_with(members[:at] + members[at + 1 :])
            needless = Mismatch.UNMENTIONED if is_optional and member in unmentioned else None
            for key in absent:
                self._mark_fork(
                    call.adding_before(here, key), needless if key in omitted else None, can_be_wrong=is_optional
                )
            should_have_ended = not omitted and unmentioned.issuperset(members[at:])
            gave = set[int]()
            # An empty list would be a way to do nothing.
            if (at or not is_list) and valid_with(members[:at]):
                closing = call.closing_after(path, members[at - 1] if at else None)
                gave |= self._mark_fork(closing, needless if should_have_ended else None)
            if is_optional and at + 1 < len(members):
                skipping = call.skipping_to(here, members[at + 1])
                gave |= self._mark_fork(skipping, None if should_have_ended else needless)
            if not is_list:
                self._of_argument[member] |= gave
        last = members[-1] if members else None
        for key in absent:
            mismatch = Mismatch.OMITTED if key in omitted else None
            self._of_argument[key] |= self._mark_fork(call.adding_after(path, last, key), mismatch)
        if is_list and members and valid_with([*members, last]):
            self._mark_fork(call.adding_after(path, last, None))

    def _mark_fork(self, edit: Edit, mismatch: Mismatch | None = None, *, can_be_wrong: bool = True) -> set[int]:
        """Marks as a choice the first token that the edit would change, with the edit's token as an alternative.

        `mismatch` is how the reply departs from the user's words, if the edit would mend that. Returns the position.
        """
        if (fork := self.fork(edit)) is None:
            return set()
        position, token = fork
        if can_be_wrong:
            self.blameless.discard(position)
        elif position not in self.choices:
            self.blameless.add(position)
        self.choices[position].add(token)
        if mismatch:
            self.mismatches[position] = mismatch
        return {position}
