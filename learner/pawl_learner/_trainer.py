"""One round of gradient steps, sized and bounded by measured KL."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from pawl_learner._batching import filled_in, warm_up
from pawl_learner._gradients import pieces, summed_gradient
from pawl_learner._monitor import Measurement, Monitor
from pawl_learner._pace import Pace, calibrate
from pawl_learner._policy import Policy
from pawl_learner._preference import with_references
from pawl_learner._samples import Batch, Sample
from pawl_learner._scoring import replies_of, with_alternatives

_RESIZE_ATTEMPTS = 6
# With no likelihood to hold it, a policy gradient at the full rate settles on one answer within a few steps.
POLICY_GRADIENT_PACE = 1 / 16


@dataclass(frozen=True)
class Update:
    steps: int
    non_finite_steps: int
    loss: float | None
    learning_rate: float
    # The share of the round's change that was kept, to stay within the bound.
    kept: float
    before: Measurement
    after: Measurement
    # Each finite step's.
    losses: list[float] = field(default_factory=list)


def mixed(rated: Iterable[Batch], practice: Iterable[Batch]) -> Iterator[Batch]:
    """Spreads both over the run. A step of practice takes the latest rated batch that is due along with it."""
    waiting = deque(rated)
    for batch in practice:
        while len(waiting) > 1 and waiting[1].progress <= batch.progress:
            yield waiting.popleft()
        along = waiting.popleft().samples if waiting and waiting[0].progress <= batch.progress else []
        yield Batch([*batch.samples, *along], batch.progress)
    yield from waiting


class Trainer:
    def __init__(
        self,
        policy: Policy,
        *,
        max_kl: float,
        batch_size: int,
        rating_noise: float,
        gradient: Callable[[Policy, Sequence[Sample], float], tuple[float, Tensor]] = summed_gradient,
        rehearse: Callable[[], Sequence[Sample]] = list,
        on_step: Callable[[float], None] = lambda progress: None,
    ) -> None:
        self._on_step = on_step
        self._rehearse = rehearse
        self._policy = policy
        self._gradient = gradient
        self._max_kl = max_kl
        self._batch_size = batch_size
        self._noise = rating_noise
        self._weights = list(policy.weights.values())
        # What practice has to remember. It is handed on by runs that have none, too.
        self.practice: dict[str, Any] = {}
        # Most of a gradient here only shifts every reply the same way. Muon evens out its directions, so what tells
        # one request from another is learned as fast as that shift. With Adam it takes many times the steps.
        self._optimizer = torch.optim.Muon(self._weights, weight_decay=0, momentum=0.8, adjust_lr_fn="match_rms_adamw")

    @cached_property
    def _pace(self) -> Pace:
        return calibrate(self._policy)

    def state(self) -> dict[str, Any]:
        return {"optimizer": self._optimizer.state_dict(), "pace": asdict(self._pace), "practice": self.practice}

    def restore(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        self._pace = Pace(**state["pace"])
        self.practice = state.get("practice", {})

    def train(self, samples: Sequence[Sample], watched: Sequence[Sample], practice: Iterable[Batch] = ()) -> Update:
        """Takes one pass over `samples` and `practice` together, and ends within the KL bound on `watched`."""
        rate = self._pace.rate
        warm_up(self._policy, [*watched, *samples])
        monitor = Monitor(self._policy, watched)
        parent = [weight.detach().clone() for weight in self._weights]
        samples = with_references(self._policy, self._with_alternatives(samples))
        count = math.ceil(len(samples) / self._batch_size)
        rated = [Batch(samples[number::count], number / count) for number in range(count)]
        # Steps shrink through the round. A last step at full size would leave every reply leaning one way.
        results = []
        for each in mixed(rated, practice):
            self._on_step(each.progress)
            results.append(self._step(each.samples, rate * (1 - each.progress)))
        losses = [loss for loss in results if loss is not None]
        kept, after = self._pull_within_bound(monitor, parent)
        self._pace.record_round(len(losses), kept)
        return Update(
            len(losses),
            len(results) - len(losses),
            fmean(losses) if losses else None,
            rate,
            kept,
            monitor.parent,
            after,
            [round(loss, 4) for loss in losses],
        )

    def _step(self, batch: Sequence[Sample], rate: float) -> float | None:
        """Returns None, and moves nothing, where the loss or its gradient is not finite."""
        loss, gradient = self._gradient(self._policy, [*batch, *self._rehearse()], self._noise)
        for weight, part in pieces(self._policy, gradient / len(batch)):
            weight.grad = part
        norm = torch.nn.utils.clip_grad_norm_(self._weights, 1.0)
        if not (math.isfinite(loss) and norm.isfinite()):
            return None
        unanchored = all(sample.credit for sample in batch)
        self._optimizer.param_groups[0]["lr"] = rate * (POLICY_GRADIENT_PACE if unanchored else 1)
        self._optimizer.step()
        return loss / len(batch)

    def _with_alternatives(self, samples: Sequence[Sample]) -> list[Sample]:
        def needs_them(sample: Sample) -> bool:
            return sample.approval < 1 and any(reply.wording for reply in sample.replies)

        def fill(pack: list[Sample]) -> list[Sample]:
            return with_alternatives(pack, self._policy.logits(replies_of(pack)), self._policy.vocabulary)

        with self._policy.as_base():
            return filled_in(self._policy, samples, needs_them, fill)

    def _pull_within_bound(self, monitor: Monitor, parent: list[Tensor]) -> tuple[float, Measurement]:
        kept, measured = 1.0, monitor.measure()
        for _ in range(_RESIZE_ATTEMPTS):
            if measured.kl <= self._max_kl or not math.isfinite(measured.kl):
                break
            # KL grows about as the square of a change.
            factor = 0.9 * math.sqrt(self._max_kl / measured.kl)
            self._resize(parent, factor)
            kept, measured = kept * factor, monitor.measure()
        return kept, measured

    @torch.no_grad()
    def _resize(self, parent: list[Tensor], factor: float) -> None:
        for weight, start in zip(self._weights, parent, strict=True):
            weight.lerp_(start, 1 - factor)
