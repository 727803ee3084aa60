"""The state of one run's practice, which the loop shares with its methods."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from random import Random
from statistics import fmean

from _pawl_core import Json

_RAMP_BATCHES = 32
_EPISODES_PER_POINT = 32


@dataclass
class RlStats:
    # Whether each episode of a task's first round passed, by task set. Later rounds go to hard tasks alone.
    passes: defaultdict[str, list[bool]] = field(default_factory=lambda: defaultdict(list))
    # The same, by the task's id, which begins with its set's name.
    task_passes: defaultdict[str, list[bool]] = field(default_factory=lambda: defaultdict(list))
    # Episodes with no score, and scored ones that were not trained on, by reason.
    missing: Counter[str] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)
    # Scored episodes of later rounds, those of them that had a hint, and the passes that were learned from those.
    retried: int = 0
    hinted: int = 0
    hinted_passes: int = 0
    batches: int = 0
    replayed: int = 0
    staleness: int = 0

    def metrics(self) -> Json:
        return {
            "episodes": sum(map(len, self.passes.values())) + self.retried,
            "passed": {task_set: fmean(passes) for task_set, passes in self.passes.items()},
            "passed_over_time": {task_set: _curve(passes) for task_set, passes in self.passes.items()},
            "retried": self.retried,
            "hinted": self.hinted,
            "hinted_passes": self.hinted_passes,
            "batches": self.batches,
            "replayed": self.replayed,
            "staleness": self.staleness,
            "missing": dict(self.missing),
            "left_out": dict(self.left_out),
        }


@dataclass
class RlState:
    rng: Random
    # Plain data that methods keep from run to run, each under its own key. It is saved with a version, so a rollback
    # restores it. Erasure does not reach it, so it must hold none of a user's words.
    persistent: Json = field(default_factory=dict)
    # The batches trained on so far, in earlier runs too.
    batches: int = 0
    stats: RlStats = field(default_factory=RlStats)

    def ramp(self, ahead: int = 0) -> float:
        """Returns a warm-up factor that rises from 0 to 1 on a cosine, as it will be `ahead` batches from now."""
        return (1 - math.cos(math.pi * min((self.batches + ahead) / _RAMP_BATCHES, 1))) / 2

    def saved(self) -> Json:
        return self.persistent | {"batches": self.batches}


def _curve(passes: list[bool]) -> list[float]:
    return [fmean(passes[start : start + _EPISODES_PER_POINT]) for start in range(0, len(passes), _EPISODES_PER_POINT)]
