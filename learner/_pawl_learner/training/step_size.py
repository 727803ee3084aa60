"""Sets the learning rate, from how sensitive the model is measured to be, and how far one run moves a version."""

import math
from dataclasses import dataclass

import torch

from _pawl_learner.model.policy import Policy
from _pawl_learner.training.monitor import KlMonitor
from _pawl_learner.types import Completion

# Fixed, so that a model gets the same rate whatever its first ratings happen to be.
_CALIBRATION_TEXT = (
    "Thank you for your message. I have looked up the order, and it left our warehouse on Tuesday. If it has not "
    "arrived by the end of the week, reply here and we will send another or give you your money back. Is there "
    "anything else that you would like to know?"
)
# Small enough that KL still grows as the square of a change.
_CALIBRATION_KL = 0.01
_ATTEMPTS = 8
# Tuned on the default model; the calibration and the adapter's width carry it over to others.
_RATE_SCALE = 20.0
# At the full rate, a step changes LoRA's A by at most this share of its first size.
_MAX_CHANGE_OF_A = 0.01

# The rate falls as an adapter ages, so that it settles, but never so far that it could not learn a new rule.
_HALVING_STEPS = 256
_MIN_DECAY = 0.25
_RECOVERY = 1.25
# An average counts at most this many earlier steps, so that it can follow a rule that has changed.
_AVERAGED_STEPS = 96


@dataclass
class LearningRate:
    """The schedule across runs. It is saved with the optimiser's state."""

    full_rate: float
    steps: int = 0
    # Below 1 after runs that overshot the KL bound.
    caution: float = 1.0

    @property
    def rate(self) -> float:
        return self.full_rate * self.caution * max(1 / (1 + self.steps / _HALVING_STEPS), _MIN_DECAY)

    def record_round(self, steps: int, kept: float) -> None:
        self.steps += steps
        self.caution = min(self.caution * (_RECOVERY if kept == 1 else max(kept, 0.5)), 1)


def share_for_lora_a(full_rate: float, inputs: float) -> float:
    """The share of the rate that LoRA's A gets, in layers with so many inputs.

    A model with large weights needs a large B, and is calibrated to a high rate. But A starts at the same size in any
    model, and at that rate a few steps would overwrite it.
    """
    first_size = 1 / math.sqrt(3 * inputs)  # PEFT draws A uniformly from within 1 / sqrt(inputs) of 0.
    return min(_MAX_CHANGE_OF_A * first_size / full_rate, 1)


def share_in_average(earlier: int, steps: int) -> float:
    """The share of a run of `steps` in an average over all runs, in which the nth step has a weight of n."""
    earlier = min(earlier, _AVERAGED_STEPS)
    return 1 - (earlier / (earlier + steps)) ** 2 if steps else 1


@torch.no_grad()
def calibrate(policy: Policy) -> LearningRate:
    """Finds how large a random change to a new adapter moves the model by a set KL, and derives a rate from that."""
    saved = [weight.clone() for weight in policy.weights.values()]
    policy.reset()
    tokens = policy.tokenizer.encode(_CALIBRATION_TEXT)
    monitor = KlMonitor(policy, [Completion(tokens[:1], tokens[1:])])
    generator = torch.Generator().manual_seed(0)
    noise = {w: torch.randn(w.shape, generator=generator) for name, w in policy.weights.items() if "lora_B" in name}
    scale = 1e-3
    for _ in range(_ATTEMPTS):
        for weight, direction in noise.items():
            weight.copy_(scale * direction)
        factor = min(math.sqrt(_CALIBRATION_KL / max(monitor.measure().kl, 1e-12)), 10)
        scale *= factor
        if 0.8 < factor < 1.25:
            break
    for weight, value in zip(policy.weights.values(), saved, strict=True):
        weight.copy_(value)
    # Over n outputs, a random change adds up as the root of n, and a gradient step as n.
    return LearningRate(_RATE_SCALE * scale / math.sqrt(sum(len(weight) for weight in noise)))
