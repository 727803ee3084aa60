"""What practice carries from run to run. It is saved with a version, so a rollback takes it back too."""

from dataclasses import dataclass, field
from typing import Self

from _pawl_core import Json
from _pawl_learner.rl.curriculum import Difficulty
from _pawl_learner.rl.replay import Successes
from _pawl_learner.rl.trajectories import Trajectory
from _pawl_learner.types import Completion

_ENTROPY_MEMORY = 0.9


@dataclass
class RlState:
    batches: int = 0
    entropy: float | None = None
    difficulty: Difficulty = field(default_factory=Difficulty)
    successes: Successes = field(default_factory=Successes)

    def observe_entropy(self, entropy: float) -> float:
        """Returns the running average."""
        average = entropy if self.entropy is None else self.entropy
        self.entropy = _ENTROPY_MEMORY * average + (1 - _ENTROPY_MEMORY) * entropy
        return self.entropy

    def saved(self) -> Json:
        successes = {task: list(map(_saved, kept)) for task, kept in self.successes.by_task.items()}
        return {
            "batches": self.batches,
            "entropy": self.entropy,
            "beliefs": self.difficulty.beliefs,
            "successes": successes,
        }

    @classmethod
    def restored(cls, saved: Json) -> Self:
        if not saved:
            return cls()
        successes = {task: list(map(_restored, kept)) for task, kept in saved["successes"].items()}
        return cls(saved["batches"], saved["entropy"], Difficulty(dict(saved["beliefs"])), Successes(successes))


def _saved(attempt: Trajectory) -> Json:
    steps = [[reply.prompt, reply.tokens] for reply in attempt.completions]
    return {"steps": steps, "logprobs": attempt.behaviour, "reward": attempt.reward}


def _restored(saved: Json) -> Trajectory:
    return Trajectory([Completion(*step) for step in saved["steps"]], saved["logprobs"], saved["reward"], passed=True)
