"""Measures the operator's limits on all of a canary's replies."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from _pawl_core.config import GuardrailsConfig
from _pawl_store import TrafficRow

# Below MIN_REPLIES a guardrail stays open. From AMPLE_REPLIES, the mean need only be inside the limit.
MIN_REPLIES, AMPLE_REPLIES = 30, 300
# A guardrail is broken once the mean is this many standard errors past its limit.
_BROKEN_ERRORS = 3


@dataclass(frozen=True)
class Reading:
    status: Literal["kept", "open", "broken"]
    text: str


@dataclass(frozen=True)
class Guardrail:
    key: str
    limit: float
    measure: Callable[[TrafficRow], float]
    spec: str  # the format spec for its numbers
    sign: int = 1  # 1 for a maximum, -1 for a minimum

    def read(self, canary: Sequence[TrafficRow], live: Sequence[TrafficRow]) -> Reading:
        """Checks the canary. If the live version is past the limit too, the canary need only be no worse."""
        if len(canary) < MIN_REPLIES:
            return Reading("open", f"{self.key} needs {MIN_REPLIES} replies, and has {len(canary)}")
        (mean, error), (live_mean, live_error) = self._estimate(canary), self._estimate(live)
        text = f"{self.key} is {self.limit:{self.spec}}, and {len(canary)} replies average {mean:{self.spec}}"
        excess = self.sign * (mean - self.limit)
        if len(live) >= MIN_REPLIES and self.sign * (live_mean - self.limit) > 0:
            excess, error = self.sign * (mean - live_mean), math.hypot(error, live_error)
            text += f"; the live version is past it too, so its {live_mean:{self.spec}} is the bar"
        ample = len(canary) >= AMPLE_REPLIES
        if excess <= (0 if ample else -error):
            return Reading("kept", text)
        return (
            Reading("broken", text)
            if excess > _BROKEN_ERRORS * error
            else Reading("open", f"{text}: too close to call")
        )

    def _estimate(self, replies: Sequence[TrafficRow]) -> tuple[float, float]:
        """Returns the mean and its standard error."""
        values = [self.measure(reply) for reply in replies] or [0]
        mean = fmean(values)
        return mean, math.dist(values, [mean] * len(values)) / len(values)


def guardrails_of(config: GuardrailsConfig) -> Iterator[Guardrail]:
    for tool, limit in config.max_call_rate.items():
        yield Guardrail(f"max_call_rate.{tool}", limit, _calls(tool), ".1%")
    for tool, limit in config.min_call_rate.items():
        yield Guardrail(f"min_call_rate.{tool}", limit, _calls(tool), ".1%", sign=-1)
    if config.max_error_rate is not None:
        yield Guardrail("max_error_rate", config.max_error_rate, lambda reply: reply.faulty, ".1%")
    if config.max_seconds is not None:
        yield Guardrail("max_seconds", config.max_seconds, lambda reply: reply.seconds, ".2f")
    if config.max_tokens is not None:
        yield Guardrail("max_tokens", config.max_tokens, lambda reply: reply.tokens, ".0f")


def _calls(tool: str) -> Callable[[TrafficRow], float]:
    return lambda reply: tool in reply.called
