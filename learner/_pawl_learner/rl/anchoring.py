"""What `anchored-grpo` adds to GRPO: it replays passes as thumbs-up, and groups with no reward as thumbs-down."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from random import Random

import torch
from torch import Tensor

from _pawl_learner.logits import Logits
from _pawl_learner.objectives.decisions import alternatives_present, decisions_in
from _pawl_learner.objectives.thumbs import Thumb
from _pawl_learner.samples.blame import with_blame
from _pawl_learner.samples.credit import allow_switches, thin_closing_text
from _pawl_learner.types import Completion, Example, Sample, TokenRules

_GROUPS_KEPT = 256
# Where few groups leave a verdict, the same ones would otherwise be learned by heart.
_MAX_TIMES_TRAINED = 4
_ALTERNATIVES_WEIGHT = 0.25
# A failure is blamed on its choices only if the values in its calls had at least this probability.
_SURE = 0.5

# The tokens that one step chose among listed options.
_Choices = tuple[int, ...]


@dataclass(frozen=True)
class Elimination:
    """A thumbs-down that also raises every listed alternative, so that even one that is never sampled gets tried."""

    noise: float
    lr_scale = 1.0

    def loss(self, completions: Sequence[Completion], logits: Sequence[Logits], rules: TokenRules) -> Tensor:
        mean_alternatives = []
        for completion, rows in zip(completions, logits, strict=True):
            # Logprobs as [choices, options], with the sampled option first.
            choices = decisions_in(completion, rows, rules).choices
            present = alternatives_present(choices)
            mean_alternatives.append((choices[:, 1:] * present).sum(1) / present.sum(1).clamp(min=1))
        down = Thumb(0, self.noise).loss(completions, logits, rules)
        return down - _ALTERNATIVES_WEIGHT * (1 - self.noise) * torch.cat(mean_alternatives).mean()


@dataclass
class _Group:
    task_set: str
    # Either all of them passed, or all failed.
    episodes: list[Example]
    times_trained: int = 0


@dataclass
class _Failures:
    """Counts the failures in groups that also had a pass. The defaults are a prior of one in two."""

    seen: int = 2
    with_right_choices: int = 1

    @property
    def noise(self) -> float:
        """Returns the label noise whose odds equal the share of failures that made the same choices as a pass."""
        return self.with_right_choices / (self.with_right_choices + self.seen)


class AnchorReplay:
    """A replay buffer of the verifier's verdicts.

    A policy gradient is zero on a task that always fails, so whatever passes first would take over. Here a pass
    stays a target however unlikely it has become, and a group with no reward counts against its choices. Where it
    made none, it counts against its words, or a reply that often passes, such as "I don't know", would take over.
    """

    def __init__(self) -> None:
        self._kept: deque[_Group] = deque(maxlen=_GROUPS_KEPT)
        self._failures: defaultdict[str, _Failures] = defaultdict(_Failures)
        # For each task set, the choices that every pass has begun with, bar its last. Failures are not blamed on them.
        self._prefixes: dict[str, list[_Choices]] = {}
        # The latest episodes that made no choices. Together they tell which of a failure's words to blame.
        self._free_text: defaultdict[str, deque[Example]] = defaultdict(lambda: deque(maxlen=_GROUPS_KEPT))

    def add(self, task_set: str, episodes: Sequence[Example]) -> None:
        """Takes the episodes of one group, each with its reward as its approval."""
        passes = [each for each in episodes if each.approval == 1]
        failures = [each for each in episodes if each.approval == 0 and each.has_choices]
        free_text = [each for each in episodes if each.approval in (0, 1) and not each.has_choices]
        self._free_text[task_set] += free_text
        if passes:
            right = set(map(_choices, passes))
            self._failures[task_set].seen += len(failures)
            self._failures[task_set].with_right_choices += sum(_choices(each) in right for each in failures)
            self._kept.append(_Group(task_set, passes))
            for *prefix, _ in filter(None, map(_choices, passes)):
                self._prefixes[task_set] = _common_prefix(self._prefixes.get(task_set, prefix), prefix)
        elif not any(each.approval for each in episodes):
            prefix = self._prefixes.get(task_set, [])
            suspects = (_only_choices(each, prefix) for each in failures if _is_sure_of_its_values(each))
            words_can_pass = any(each.approval for each in self._free_text[task_set])
            if blamed := [each for each in suspects if each.completions] + (free_text if words_can_pass else []):
                self._kept.append(_Group(task_set, blamed))

    def draw(self, count: int, rng: Random) -> list[Sample]:
        """Returns an episode from each of `count` groups: new ones first, then mostly those seldom trained on."""
        # Until a task set has a pass to move towards, thumbs-down would only scatter its choices.
        solvable = {each.task_set for each in self._kept if each.episodes[0].approval}
        usable = [each for each in self._kept if each.task_set in solvable and each.times_trained < _MAX_TIMES_TRAINED]
        drawn: defaultdict[str, list[Example]] = defaultdict(list)
        for group in sorted(usable, key=lambda each: rng.expovariate(1) * each.times_trained)[:count]:
            group.times_trained += 1
            drawn[group.task_set].append(thin_closing_text(rng.choice(group.episodes), rng))
        return [sample for task_set, episodes in drawn.items() for sample in self._samples(task_set, episodes)]

    def _samples(self, task_set: str, episodes: Sequence[Example]) -> Iterator[Sample]:
        in_words = []
        for each in episodes:
            if each.approval:
                yield Sample(each.completions, Thumb(1, noise=0))
            elif each.has_choices:
                yield Sample(each.completions, Elimination(self._failures[task_set].noise))
            else:
                in_words.append(each)
        if in_words:
            others = [each for each in self._free_text[task_set] if not any(each is own for own in in_words)]
            # Unless it may switch, the decision to answer counts as form, which even a thumbs-down reinforces.
            switchable = allow_switches([*in_words, *others])[: len(in_words)]
            for each in with_blame(switchable, others, noise=0):
                yield Sample(each.completions, Thumb(0, noise=0, chances_right=each.chances_right))


def _choices(episode: Example) -> tuple[_Choices, ...]:
    return tuple(tuple(step.tokens[at] for at in step.choices) for step in episode.completions if step.choices)


def _is_sure_of_its_values(episode: Example) -> bool:
    """An id that is copied is seldom what went wrong. A query that is made up often is, whichever tool it went to."""
    calls = (step for step in episode.completions if step.calls and step.logprobs)
    return sum(step.logprobs[at] for step in calls for at in step.wording) >= math.log(_SURE)


def _common_prefix(one: Sequence[_Choices], other: Sequence[_Choices]) -> list[_Choices]:
    return [step for step, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def _only_choices(episode: Example, prefix: Sequence[_Choices]) -> Example:
    """Keeps only the choices after `prefix`. With no pass to compare, nothing says which wording would be better."""
    steps = [replace(step, wording={}, opening=None) for step in episode.completions if step.choices]
    return replace(episode, completions=steps[len(_common_prefix(prefix, _choices(episode))) :])
