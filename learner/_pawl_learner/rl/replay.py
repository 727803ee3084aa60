"""Two ways to learn again from an episode that went well."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from statistics import fmean, median

from _pawl_learner.rl.trajectories import Group, Trajectory, rewards_of

_KEPT_FOR_A_TASK = 2
# They are saved with every version.
_MAX_SUCCESS_TOKENS = 2**19

_IMITATION_SLOTS = 2048
_IMITATION_BATCHES = 10
_RECENT_GROUPS = 256


@dataclass
class Successes:
    """ARPO: each task's latest passes, the task that passed longest ago first."""

    by_task: dict[str, list[Trajectory]] = field(default_factory=dict)

    def rescue(self, task: str, group: Group, rng: Random) -> Group:
        """Where every episode failed, an earlier pass takes the place of one."""
        # One made under another prompt, or with other tools, is no longer an attempt at this task.
        kept = [
            each for each in self.by_task.get(task, []) if each.completions[0].prompt == group[0].completions[0].prompt
        ]
        return group if not kept or any(each.passed for each in group) else [*group[:-1], rng.choice(kept)]

    def remember(self, task: str, group: Group) -> None:
        if passes := [attempt for attempt in group if attempt.passed]:
            self.by_task[task] = [*self.by_task.pop(task, []), *passes][-_KEPT_FOR_A_TASK:]
            while self._tokens() > _MAX_SUCCESS_TOKENS:
                del self.by_task[next(iter(self.by_task))]

    def _tokens(self) -> int:
        completions = (reply for kept in self.by_task.values() for attempt in kept for reply in attempt.completions)
        return sum(len(reply.prompt) + len(reply.tokens) for reply in completions)


class Imitation:
    """SPEAR: recent episodes that beat their groups, for as long as they still beat what is usual."""

    def __init__(self) -> None:
        self._episodes: deque[tuple[int, Trajectory]] = deque(maxlen=_IMITATION_SLOTS)
        self._means: deque[float] = deque(maxlen=_RECENT_GROUPS)

    def remember(self, batch: int, groups: Sequence[Group]) -> None:
        for group in groups:
            self._means.append(mean := fmean(rewards_of(group)))
            self._episodes.extend((batch, attempt) for attempt in group if attempt.reward > mean + 1e-6)

    def draw(self, batch: int, count: int, rng: Random) -> list[tuple[Trajectory, float]]:
        """Each with its advantage as it stands now."""
        while self._episodes and self._episodes[0][0] <= batch - _IMITATION_BATCHES:
            self._episodes.popleft()
        usual = median(self._means or [0])
        worthy = [(attempt, attempt.reward - usual) for _, attempt in self._episodes if attempt.reward > usual]
        return rng.sample(worthy, min(count, len(worthy)))
