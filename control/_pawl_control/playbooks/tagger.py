"""Learns which words of a request people have wanted as which argument, and points them out in a new request.

This is slot tagging, by an averaged structured perceptron (Collins, 2002). A word's tag is an argument's name.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate
from random import Random
from typing import NamedTuple, TypeAlias

from _pawl_core.privacy import COMMON_WORDS, word_matches

# For each word, what is known of it and its neighbours.
_Features: TypeAlias = list[list[Hashable]]
_Tags: TypeAlias = tuple[str | None, ...]

_PASSES, _BEAM = 20, 8
# In training, a word's right tag must win by this much, so that even a few cases give weight to many features.
_MARGIN = 60
_START, _END = "^", "$"
# These hold a word together, as in "B-204" or "o'clock".
_JOINER = re.compile("[-./:@+_'\u2019]")
# Of a request's words that are no value, this share must be among those that the tagger has read.
_FAMILIAR = 0.5


class _Word(NamedTuple):
    text: str
    start: int
    end: int


class Draft(NamedTuple):
    arguments: dict[str, str | int]
    # How many of the request's other words the tagger knows.
    evidence: int


class Tagger:
    def __init__(self, cases: Sequence[tuple[str, dict[str, str | int]]]) -> None:
        """Takes requests with their right arguments. One that its request does not spell out teaches nothing."""
        read = [(_words(text), arguments) for text, arguments in cases]
        self._known = {word.text.casefold() for words, _ in read for word in words}
        self._numbers = {name for _, arguments in cases for name, value in arguments.items() if isinstance(value, int)}
        tagged = [(_features(words), _tags(words, arguments)) for words, arguments in read]
        self._names = [None, *sorted({name for _, tags in tagged for name in tags if name})]
        self._weights = defaultdict[Hashable, Counter[str | None]](Counter)
        # The sum of the weights after each step, which ranks tags as their average does.
        summed, rng = self._weights.copy(), Random(0)
        steps = [each for _ in range(_PASSES) for each in rng.sample(tagged, len(tagged))]
        for done, (features, right) in enumerate(steps):
            if (guessed := self._best(features, right)) == right:
                continue
            for tags, sign in ((right, 1), (guessed, -1)):
                for own, previous, tag in zip(features, (None, *tags), tags, strict=False):
                    for feature in (*own, ("after", previous)):
                        self._weights[feature][tag] += sign
                        summed[feature][tag] += sign * (len(steps) - done)
        self._weights = summed

    def draft(self, request: str) -> Draft | None:
        """Each value is a stretch of the request. It is None for a request unlike those that the tagger has read."""
        words, spans, known = _words(request), dict[str, tuple[int, int]](), []
        for word, name in zip(words, self._best(_features(words)), strict=True):
            if name:
                spans[name] = spans.get(name, (word.start,))[0], word.end
            else:
                known.append(word.text.casefold() in self._known)
        texts = {name: request[start:end] for name, (start, end) in spans.items()}
        arguments: dict[str, str | int] = {
            name: int(text) if name in self._numbers else text
            for name, text in texts.items()
            if name not in self._numbers or text.isdecimal()
        }
        return Draft(arguments, sum(known)) if arguments and sum(known) >= max(_FAMILIAR * len(known), 1) else None

    def _best(self, features: _Features, right: _Tags = ()) -> _Tags:
        """A beam search, in which an argument gets one run of words. Tags that are not `right` get the margin."""
        beam: list[tuple[int, _Tags]] = [(0, ())]
        for at, own in enumerate(features):
            scores = Counter({name: _MARGIN for name in self._names if right and name != right[at]})
            for feature in own:
                scores.update(self._weights.get(feature))
            by_last_tag = dict[str | None, tuple[int, _Tags]]()
            for so_far, tags in beam:
                previous = tags[-1] if tags else None
                following, used = self._weights.get(("after", previous), Counter()), set(tags) - {None, previous}
                for name in self._names:
                    score = so_far + scores[name] + following[name]
                    if name not in used and (name not in by_last_tag or score > by_last_tag[name][0]):
                        by_last_tag[name] = score, (*tags, name)
            beam = sorted(by_last_tag.values(), key=lambda each: -each[0])[:_BEAM]
        return beam[0][1]


def _words(text: str) -> list[_Word]:
    words: list[_Word] = []
    for match in word_matches(text):
        start = words.pop().start if words and _JOINER.fullmatch(text, words[-1].end, match.start()) else match.start()
        words.append(_Word(text[start : match.end()], start, match.end()))
    return words


def _tags(words: list[_Word], arguments: dict[str, str | int]) -> _Tags:
    """The longest value goes first, since a shorter one may be a part of it too."""
    folded, tags = [each.text.casefold() for each in words], list[str | None]([None] * len(words))
    for name, value in sorted(arguments.items(), key=lambda pair: -len(str(pair[1]))):
        wanted = [each.text.casefold() for each in _words(str(value))]
        spans = (slice(at, at + len(wanted)) for at in range(len(words)))
        if span := next((each for each in spans if folded[each] == wanted and not any(tags[each])), None):
            tags[span] = [name] * len(wanted)
    return tuple(tags)


def _features(read: list[_Word]) -> _Features:
    def latest_common(latest: str, word: str) -> str:
        return word if word in COMMON_WORDS else latest

    words = [_START, _START, *(each.text.casefold() for each in read), _END, _END]
    # A first word is capitalised whatever it is.
    shapes = [_START, _START, *(_shape(each.text) if at else "first" for at, each in enumerate(read)), _END]
    # Such a word as "to" or "from" tells what a value is, even several words away.
    before, after = list(accumulate(words, latest_common)), list(accumulate(words[::-1], latest_common))[::-1]
    found: _Features = []
    for at, word in enumerate(words[2:-2], 2):
        # The word is there twice, since it tells more than any other feature.
        own: list[Hashable] = [None, word, word, word[:4], word[-3:], (shapes[at], word in COMMON_WORDS)]
        own += [words[at - 2], words[at - 1], words[at + 1], words[at + 2], before[at - 1], after[at + 1]]
        own += [(shapes[at - 1], shapes[at]), (shapes[at], shapes[at + 1])]
        found.append(list(enumerate(own)))
    return found


def _shape(word: str) -> str:
    if any(map(str.isdigit, word)):
        return "number"
    return "capitals" if word.isupper() and len(word) > 1 else "title" if word[0].isupper() else "lower"
