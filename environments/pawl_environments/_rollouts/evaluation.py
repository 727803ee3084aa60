"""Scores versions on the same tasks."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import fmean, stdev

from _pawl_core import Z_95, Json, wilson_interval
from pawl_environments._rollouts.episodes import Rollout, RolloutRequest
from pawl_environments._rollouts.runner import RolloutRunner


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


def pass_at(k: int, attempts: int, passes: int) -> float:
    """Returns the chance that k of a task's attempts, drawn without replacement, hold a pass."""
    return 1 - math.comb(attempts - passes, k) / math.comb(attempts, k)


def paired_difference(rates: dict[int, float], baseline: dict[int, float]) -> Estimate | None:
    differences = [rate - baseline[task] for task, rate in rates.items() if task in baseline]
    if not differences:
        return None
    # One win and one loss are added, so that a few tasks that all agree do not give an interval of no width.
    padded = [*differences, -1, 1]
    margin = Z_95 * stdev(padded) / math.sqrt(len(padded))
    return Estimate(fmean(differences), max(fmean(padded) - margin, -1), min(fmean(padded) + margin, 1))


@dataclass(frozen=True)
class EvalResults:
    """One version's attempts, task by task."""

    by_task: list[list[Rollout]]

    @property
    def missing(self) -> Counter[str]:
        return Counter(each.missing for attempts in self.by_task for each in attempts if each.missing)

    def rates(self, k: int) -> dict[int, float]:
        """Returns pass@k for each task that has k scored attempts."""
        scored = ([each.passed for each in attempts if not each.missing] for attempts in self.by_task)
        return {task: pass_at(k, len(passes), sum(passes)) for task, passes in enumerate(scored) if len(passes) >= k}

    def estimate(self, k: int) -> Estimate | None:
        """Returns pass@k with a Wilson interval over tasks, since attempts at one task are not independent."""
        return Estimate(*wilson_interval(list(rates.values()))) if (rates := self.rates(k)) else None


def attempt_all(
    runner: RolloutRunner,
    requests: Sequence[RolloutRequest],
    attempts: int,
    progress: Callable[[], None] = lambda: None,
) -> EvalResults:
    async def play(request: RolloutRequest) -> Rollout:
        rollout = await runner.play(request)
        # A prompt's tokens would be most of the memory, and no score needs them.
        return replace(rollout, steps=[replace(step, prompt_token_ids=[]) for step in rollout.steps])

    with runner.guest_pool.holding(*(request.version for request in requests)):
        futures = [[runner.start(partial(play, each)) for _ in range(attempts)] for each in requests]
        for _ in as_completed(future for row in futures for future in row):
            progress()
    return EvalResults([[future.result() for future in row] for row in futures])


def compare(results: dict[str, EvalResults], k: int) -> Json:
    """Returns each version's estimates. `gain` is its pass@1 less the first version's, paired by task."""
    first = next(iter(results.values()))
    report: Json = {}
    for name, each in results.items():
        gain = None if each is first else paired_difference(each.rates(1), first.rates(1))
        estimates = {"pass_at_1": each.estimate(1), "pass_at_k": each.estimate(k), "gain": gain}
        report[name] = {key: value and asdict(value) for key, value in estimates.items()}
        report[name]["missing"] = dict(each.missing)
    return report
