"""Replays what the verifier said of earlier groups: passes as targets, and failures as choices to move away from."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from random import Random

import torch
from torch import Tensor

from _pawl_learner.objectives.decisions import alternatives_present, decisions_in
from _pawl_learner.objectives.thumbs import Thumb
from _pawl_learner.samples.replay import thin_closing_text
from _pawl_learner.types import Completion, Example, Sample, TokenRules

_GROUPS_KEPT = 256
_EVEN_SHARE = 0.25

# The tokens that one step chose among listed options.
_Choices = tuple[int, ...]


@dataclass(frozen=True)
class Elimination:
    """A thumbs-down that also lifts every listed alternative, so that even one that is never sampled gets tried."""

    noise: float
    pace = 1.0

    def loss(self, completions: Sequence[Completion], logits: Sequence[Tensor], rules: TokenRules) -> Tensor:
        each_other = []
        for completion, rows in zip(completions, logits, strict=True):
            choices = decisions_in(completion, rows, rules).choices
            present = alternatives_present(choices)
            each_other.append((choices[:, 1:] * present).sum(1) / present.sum(1).clamp(min=1))
        down = Thumb(0, self.noise).loss(completions, logits, rules)
        return down - _EVEN_SHARE * (1 - self.noise) * torch.cat(each_other).mean()


@dataclass
class _Group:
    task_set: str
    # All passed, or all failed.
    episodes: list[Example]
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


class AnchorReplay:
    """A policy gradient is silent on a task that always fails, so whatever passes first would take over.

    Here a pass stays a target however unlikely it has become, and a group with no reward counts against its choices.
    """

    def __init__(self) -> None:
        self._kept: deque[_Group] = deque(maxlen=_GROUPS_KEPT)
        self._failures: defaultdict[str, _Failures] = defaultdict(_Failures)
        # For each course, the choices that every pass has begun with, short of its last. A failure is not their fault.
        self._leads: dict[str, list[_Choices]] = {}

    def remember(self, task_set: str, episodes: Sequence[Example]) -> None:
        """`episodes` are of one task, each with its reward as its approval."""
        passes = [each for each in episodes if each.approval == 1]
        failures = [each for each in episodes if each.approval == 0 and each.has_choices]
        if passes:
            right = set(map(_choices, passes))
            self._failures[task_set].seen += len(failures)
            self._failures[task_set].with_right_choices += sum(_choices(each) in right for each in failures)
            self._kept.append(_Group(task_set, passes))
            for *lead, _ in filter(None, map(_choices, passes)):
                self._leads[task_set] = _in_common(self._leads.get(task_set, lead), lead)
        elif not any(each.approval for each in episodes):
            lead = self._leads.get(task_set, [])
            if blamed := [each for failure in failures if (each := _only_choices(failure, lead)).completions]:
                self._kept.append(_Group(task_set, blamed))

    def draw(self, count: int, rng: Random) -> list[Sample]:
        """An episode from each of `count` groups: new ones first, then at random, favouring the seldom trained."""
        # With nothing to move towards, blame would only scatter the choices.
        solvable = {each.task_set for each in self._kept if each.episodes[0].approval}
        usable, samples = [each for each in self._kept if each.task_set in solvable], []
        for group in sorted(usable, key=lambda each: rng.expovariate(1) * each.times_trained)[:count]:
            group.times_trained += 1
            episode = thin_closing_text(rng.choice(group.episodes), rng)
            objective = Thumb(1, noise=0) if episode.approval else Elimination(self._failures[group.task_set].noise)
            samples.append(Sample(episode.completions, objective))
        return samples


def _choices(episode: Example) -> tuple[_Choices, ...]:
    return tuple(tuple(reply.tokens[at] for at in reply.choices) for reply in episode.completions if reply.choices)


def _in_common(one: Sequence[_Choices], other: Sequence[_Choices]) -> list[_Choices]:
    return [step for step, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def _only_choices(episode: Example, lead: Sequence[_Choices]) -> Example:
    """With no pass to compare it with, nothing says which other words would be better, or when to stop."""
    replies = [replace(reply, wording={}, opening=None) for reply in episode.completions if reply.choices]
    return replace(episode, completions=replies[len(_in_common(lead, _choices(episode))) :])
