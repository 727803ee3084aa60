"""What the reward model sees of a turn. It needs no pass through a language model, and knows nothing of any task."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any, TypeAlias

import orjson

from _pawl_core import Json, Step, loads_shallow, plain_words, text_of, transcript

Features: TypeAlias = dict[Hashable, float]

# Words that agree this far are taken to be the same, so that "baths" mentions `bathrooms`.
_STEM = 4
# Only this much of a request or an answer is looked at word by word.
_MAX_WORDS = 200
_MAX_CALLS = 16
# Scales one feature up, so that the ridge shrinks its weight less than those of the many rare ones.
_CONFIDENCE_SCALE = 3


def features_of(last: Step) -> Features:
    """Describes the turn that this step ends, from the user's last message on."""
    messages = [*last.own_messages, *transcript(last.content, last.tool_calls, [])]
    asked = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)
    request = set(plain_words(text_of(messages[asked]))[-_MAX_WORDS:])
    stems = {word[:_STEM] for each in messages if each["role"] == "user" for word in plain_words(text_of(each))}
    features: defaultdict[Hashable, float] = defaultdict(float)

    calls = [
        (at, call["function"]) for at in range(asked, len(messages)) for call in messages[at].get("tool_calls", ())
    ]
    features["calls", min(len(calls), 3)] = 1
    for at, call in calls[:_MAX_CALLS]:
        tool, arguments, earlier = call["name"], _arguments(call), _Sources(messages[:at])
        listed = _dict(last.schemas.get(tool, {}).get("properties"))
        choices: list[Hashable] = [(tool,)]
        for name, value in arguments.items():
            is_pick, source = isinstance(value, bool) or "enum" in _dict(listed.get(name)), earlier.of(value)
            choices += [(tool, name), *([(tool, name, str(value))] if is_pick else [])]
            features["source", source, is_pick] += 1
            features["source", source, tool, name] = 1
        for name in listed:
            is_mentioned = any(word[:_STEM] in stems for word in plain_words(name) if len(word) > 2)
            features["given, mentioned", name in arguments, is_mentioned] += 0.5
        for choice in choices:
            features["choice", choice] = 1
            features |= _spread(("choice for word", choice, word) for word in request)

    if answer := plain_words(last.content)[:_MAX_WORDS] if not last.tool_calls else []:
        # An answer after calls has features of its own, since a rated reply may have ended at its calls.
        kind, known = "closing" if calls else "answer", _Sources(messages[:-1]).conversation
        features |= _spread((kind, "word", word) for word in set(answer))
        features[kind, "copied"] = sum(word in known for word in answer) / len(answer)
        # In steps and not as a number, so that nothing is gained by being longer than any rated answer.
        features[kind, "length", len(plain_words(last.content)).bit_length()] = 1
    return dict(features)


def confidence_of(steps: Sequence[Step]) -> Features:
    """How likely a turn's calls were when they were sampled.

    The policy has learned from the same ratings, and better. Without this, the other features overrule it on weak
    evidence. An answer's probability is left out, since it would favour the shortest.
    """
    calling = [step for step in steps if step.tool_calls]
    if known := [math.exp(sum(step.logprobs)) for step in calling if step.logprobs]:
        return {"confidence": _CONFIDENCE_SCALE * fmean(known)}
    return {"confidence unknown": 1} if calling else {}


class _Sources:
    """Where a value could have been copied from."""

    def __init__(self, messages: list[Json]) -> None:
        self.conversation = {
            word for each in messages if each["role"] != "system" for word in plain_words(text_of(each))
        }
        self._system = {word for each in messages if each["role"] == "system" for word in plain_words(text_of(each))}

    def of(self, value: Any) -> str:
        if not (words := set(plain_words(str(value)))):
            return "nothing"
        return "conversation" if words <= self.conversation else "system" if words <= self._system else "new"


def _spread(keys: Iterable[Hashable]) -> Features:
    """Together they have a length of 1, so that a long text does not outweigh the other features."""
    listed = list(keys)
    return {key: 1 / math.sqrt(len(listed)) for key in listed}


def _arguments(call: Json) -> Json:
    with suppress(orjson.JSONDecodeError, ValueError):
        return _dict(loads_shallow(call["arguments"] or "{}"))
    return {}


def _dict(value: Any) -> Json:
    """A client wrote the schemas and a model the arguments, so either may be any JSON."""
    return value if isinstance(value, dict) else {}
