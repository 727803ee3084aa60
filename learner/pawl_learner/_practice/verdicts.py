"""Replays what the verifier said of earlier groups, as thumbs that are never stray."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from random import Random

from pawl_learner._recipe import thin_closing_text
from pawl_learner._samples import Sample

_GROUPS_KEPT = 256

# The tokens that one step chose among listed options.
_Choices = tuple[int, ...]


@dataclass
class _Verdict:
    course: str
    # All passed, or all failed.
    episodes: list[Sample]
    times_trained: int = 0


@dataclass
class _Failures:
    """Those seen beside a pass. It starts at even odds."""

    seen: int = 2
    with_right_choices: int = 1

    @property
    def noise(self) -> float:
        """Its odds are the chance that a failure's choices were right, and its wording at fault."""
        return self.with_right_choices / (self.with_right_choices + self.seen)


class Verdicts:
    """A policy gradient is silent on a task that always fails, so whatever passes first would take over.

    Here a pass stays a target however unlikely it has become, and a group with no reward counts against its choices.
    """

    def __init__(self) -> None:
        self._kept: deque[_Verdict] = deque(maxlen=_GROUPS_KEPT)
        self._failures: defaultdict[str, _Failures] = defaultdict(_Failures)
        # For each course, the choices that every pass has begun with, short of its last. A failure is not their fault.
        self._leads: dict[str, list[_Choices]] = {}

    def remember(self, course: str, episodes: Sequence[Sample]) -> None:
        """`episodes` are of one task, each with its reward as its approval."""
        passes = [each for each in episodes if each.approval == 1]
        failures = [each for each in episodes if each.approval == 0 and each.has_choices]
        if passes:
            right = set(map(_choices, passes))
            self._failures[course].seen += len(failures)
            self._failures[course].with_right_choices += sum(_choices(each) in right for each in failures)
            self._kept.append(_Verdict(course, passes))
            for *lead, _ in filter(None, map(_choices, passes)):
                self._leads[course] = _in_common(self._leads.get(course, lead), lead)
        elif not any(each.approval for each in episodes):
            lead = self._leads.get(course, [])
            if blamed := [each for failure in failures if (each := _only_choices(failure, lead)).replies]:
                self._kept.append(_Verdict(course, blamed))

    def draw(self, count: int, rng: Random) -> list[Sample]:
        """An episode from each of `count` groups: new ones first, then at random, favouring the seldom trained."""
        # With nothing to move towards, blame would only scatter the choices.
        solvable = {each.course for each in self._kept if each.episodes[0].approval}
        usable, samples = [each for each in self._kept if each.course in solvable], []
        for verdict in sorted(usable, key=lambda each: rng.expovariate(1) * each.times_trained)[:count]:
            verdict.times_trained += 1
            sample = rng.choice(verdict.episodes)
            noise = 0 if sample.approval else self._failures[verdict.course].noise
            samples.append(_with_thinned_closing(replace(sample, noise=noise), rng))
        return samples


def _choices(episode: Sample) -> tuple[_Choices, ...]:
    return tuple(tuple(reply.tokens[at] for at in reply.choices) for reply in episode.replies if reply.choices)


def _in_common(one: Sequence[_Choices], other: Sequence[_Choices]) -> list[_Choices]:
    return [step for step, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def _only_choices(episode: Sample, lead: Sequence[_Choices]) -> Sample:
    """With no pass to compare it with, nothing says which other words would be better, or when to stop."""
    replies = [replace(reply, wording={}, opening=None) for reply in episode.replies if reply.choices]
    return replace(episode, replies=replies[len(_in_common(lead, _choices(episode))) :], explores=True)


def _with_thinned_closing(episode: Sample, rng: Random) -> Sample:
    """The decision to stop is always kept. Were only calls reinforced, the model would never stop calling."""
    thinned, closing = thin_closing_text(episode, rng), episode.replies[-1]
    if thinned is episode or not closing.opening:
        return thinned
    decision = replace(closing, tokens=closing.tokens[: closing.opening.position + 1], form=[], wording={})
    return replace(thinned, replies=[*thinned.replies, decision])
