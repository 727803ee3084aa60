"""The optimiser loop of one run. Its result is averaged with the parent, and kept within a bound on KL."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from random import Random
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor

from _pawl_core import Probe
from _pawl_learner.model.microbatches import warm_up
from _pawl_learner.model.policy import Policy
from _pawl_learner.training.batches import in_batches, mixed
from _pawl_learner.training.gradients import pieces, summed_gradient
from _pawl_learner.training.monitor import KlMonitor, Measurement
from _pawl_learner.training.step_size import LearningRate, calibrate, share_for_lora_a, share_in_average
from _pawl_learner.types import Batch, Completion, Sample

_RESIZE_ATTEMPTS = 6
_BISECTIONS = 3
# Without a warm-up, Adam's first batch would count about three times as much as any other.
_WARM_UP_STEPS = 4
# A candidate must keep this much of its parent's chance of making a valid call.
_VALID_CALLS_KEPT = 0.8
# In nats, on the probe. Well above float32's rounding, and enough to change what an engine computes in bf16.
MIN_EFFECT = 1e-3
# While a rule is new, only this share of the layers learns, at this multiple of the rate.
_TOP_DEPTH, _TOP_RATE = 0.25, 3


@dataclass(frozen=True)
class Update:
    """What one run's training did. It is stored among the run's metrics."""

    steps: int
    non_finite_steps: int
    loss: float | None
    learning_rate: float
    # The share of the run's change that was kept, to stay within the bound.
    kept: float
    before: Measurement
    after: Measurement
    # The loss of each step that was taken.
    losses: list[float] = field(default_factory=list)
    # The share of the optimiser's weights in the version. The rest is its parent.
    averaged: float = 1.0


class Trainer:
    def __init__(
        self,
        policy: Policy,
        *,
        max_kl: float,
        batch_size: int,
        gradient: Callable[[Policy, Sequence[Sample]], tuple[float, Tensor]] = summed_gradient,
        rehearse: Callable[[], Sequence[Sample]] = list,
        on_step: Callable[[float], None] = lambda progress: None,
    ) -> None:
        """`gradient` gives a batch's summed loss and flat gradient, and `rehearse` extra samples for each step."""
        self._on_step = on_step
        self._rehearse = rehearse
        self._policy = policy
        self._gradient = gradient
        self._max_kl = max_kl
        self._batch_size = batch_size
        self._weights = list(policy.weights.values())
        # The RL loop's state. It is saved with the optimiser's, so runs without practice pass it on too.
        self.practice: dict[str, Any] = {}
        # The names of the weights in each of the optimiser's two groups, which have their own rates.
        self._groups = [[name for name in policy.weights if part in name] for part in ("lora_A", "lora_B")]
        groups = [{"params": [policy.weights[name] for name in names]} for names in self._groups]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0)
        # Where the optimiser left off, if the policy holds an average and not those weights themselves.
        self._latest: list[Tensor] = []
        self._frozen: list[Tensor] = []

    @cached_property
    def _learning_rate(self) -> LearningRate:
        return calibrate(self._policy)

    def state(self) -> dict[str, Any]:
        adam = {"weights": self._groups, "state": self._optimizer.state_dict(), "latest": self._latest}
        return {"adam": adam, "learning_rate": asdict(self._learning_rate), "practice": self.practice}

    def restore(self, state: dict[str, Any]) -> None:
        """The optimiser and its rate start afresh if the adapter has grown deeper, or is of format 1 (Muon)."""
        self.practice = state["practice"]
        if state.get("adam", {}).get("weights") == self._groups:
            self._optimizer.load_state_dict(state["adam"]["state"])
            self._latest = state["adam"].get("latest", [])
            self._learning_rate = LearningRate(**state["learning_rate"])

    def restart_from_average(self) -> None:
        """Goes on from the weights that the policy holds, and not from where the optimiser left off."""
        self._latest = []

    def follow_rule_change(self, ratings: int, *, is_new: bool) -> None:
        """Sets the rate and the averaging as if it had learned only the `ratings` since, and replayed as many.

        At first only the top layers learn. The quickest way for all of them to stop giving the old answers is to stop
        telling requests apart, and the new answers are then hardly learned (LP-FT; Kumar and others, 2022).
        """
        self._learning_rate.steps = min(self._learning_rate.steps, 2 * ratings // self._batch_size)
        self._frozen = self._policy.weights_below(_TOP_DEPTH) if is_new else []

    def train(
        self,
        samples: Sequence[Sample],
        monitored: Sequence[Completion],
        practice: Iterable[Batch] = (),
        *,
        thumbs: float = 0,
    ) -> Update:
        """Trains on `samples` and `practice` together, and ends within the KL bound on `monitored`.

        `thumbs` is the share of the samples that are bare thumbs. The more there are, the more the result is averaged.
        Practice alone starts from the average, or it would bring back the noise that averaging took out.
        """
        rate = self._learning_rate.rate * (_TOP_RATE if self._frozen else 1)
        warm_up(self._policy, samples)
        monitor = KlMonitor(self._policy, monitored)
        parent = [weight.detach().clone() for weight in self._weights]
        for weight, latest in zip(self._weights, self._latest if samples else [], strict=False):
            weight.data.copy_(latest)
        rated = in_batches(samples, self._batch_size, Random(self._learning_rate.steps))
        # Steps shrink through the run. A last step at full size would leave every reply leaning one way.
        results = []
        for number, each in enumerate(mixed(rated, practice), self._learning_rate.steps + 1):
            self._on_step(each.progress)
            results.append(self._step(each.samples, rate * min(number / _WARM_UP_STEPS, 1) * (1 - each.progress)))
        losses = [loss for loss in results if loss is not None]
        share = 1 - thumbs * (1 - share_in_average(self._learning_rate.steps, len(losses)))
        self._resize(parent, share)
        kept, after = self._pull_within_bound(monitor, parent)
        pairs = zip(parent, self._weights, strict=True)
        if share < 1:  # The reverse of the averaging, so that the optimiser's weights are pulled back by the bound too.
            self._latest = [start.lerp(weight.detach(), 1 / share).cpu() for start, weight in pairs]
        elif samples:
            self._latest = []
        elif self._latest:  # They keep their lead over the average, for the next run on ratings.
            self._latest = [
                latest + (weight.detach() - start).cpu()
                for latest, (start, weight) in zip(self._latest, pairs, strict=True)
            ]
        self._learning_rate.record_round(len(losses), kept)
        return Update(
            len(losses),
            len(results) - len(losses),
            fmean(losses) if losses else None,
            rate,
            kept,
            monitor.parent,
            after,
            [round(loss, 4) for loss in losses],
            share,
        )

    def _step(self, batch: Sequence[Sample], rate: float) -> float | None:
        """Returns the mean loss. It returns None, and moves nothing, where the loss or its gradient is not finite."""
        loss, gradient = self._gradient(self._policy, [*batch, *self._rehearse()])
        for weight, part in pieces(self._policy, gradient / len(batch)):
            weight.grad = part
        for weight in self._frozen:
            weight.grad = None
        norm = torch.nn.utils.clip_grad_norm_(self._weights, 1.0)
        if not (math.isfinite(loss) and norm.isfinite()):
            return None
        lora_a, lora_b = self._optimizer.param_groups
        inputs = median(weight.shape[1] for weight in lora_a["params"])
        lora_b["lr"] = rate * max(sample.objective.lr_scale for sample in batch)
        lora_a["lr"] = lora_b["lr"] * share_for_lora_a(self._learning_rate.full_rate, inputs)
        self._optimizer.step()
        return loss / len(batch)

    def _pull_within_bound(self, monitor: KlMonitor, parent: list[Tensor]) -> tuple[float, Measurement]:
        """Interpolates towards the parent's weights until KL is within the bound. Returns the share that was kept."""
        kept, too_much, measured = 1.0, 1.0, monitor.measure()
        for attempt in range(_RESIZE_ATTEMPTS):
            if measured.kl <= self._max_kl or not math.isfinite(measured.kl):
                break
            # KL grows about as the square of a change. After a large one it levels off, so later attempts halve.
            factor = min(0.9 * math.sqrt(self._max_kl / measured.kl), 1 if attempt < 2 else 0.5)
            self._resize(parent, factor)
            kept, too_much, measured = kept * factor, kept, monitor.measure()
        # Where KL falls steeply, that can leave far less than the bound allows, so bisection takes some back.
        for _ in range(_BISECTIONS):
            if kept == 1 or not measured.kl < self._max_kl / 2:
                break
            middle = math.sqrt(kept * too_much)
            self._resize(parent, middle / kept)
            if (tried := monitor.measure()).kl <= self._max_kl:
                kept, measured = middle, tried
            else:
                self._resize(parent, kept / middle)
                too_much = middle
        return kept, measured

    @torch.no_grad()
    def _resize(self, parent: list[Tensor], factor: float) -> None:
        for weight, start in zip(self._weights, parent, strict=True):
            weight.lerp_(start, 1 - factor)


def refusal(update: Update, probe: Probe, max_kl: float) -> str | None:
    """Why the candidate must not be published, or None."""
    before, after = update.before.valid_calls, update.after.valid_calls
    if not update.steps:
        return "every step had a loss or gradient that was not finite"
    if not all(map(math.isfinite, [update.after.kl, *probe.logprobs])):
        return "the candidate's outputs are not finite"
    if update.after.kl > max_kl:
        return f"the candidate's KL stayed at {update.after.kl:.3g}, and learner.max_kl is {max_kl:g}"
    if before is not None and after is not None and after < _VALID_CALLS_KEPT * before:
        return f"the candidate's chance of making a valid tool call fell from {before:.0%} to {after:.0%}"
    if probe.effect < MIN_EFFECT:
        return "the candidate is too close to the base model for an engine to prove that it serves it"
    return None
