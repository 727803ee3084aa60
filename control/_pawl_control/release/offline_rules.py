"""The offline gate's decisions. All are pure functions of paired measurements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from _pawl_store import Check, CheckResult, GateVerdict

MIN_PAIRS = 6
# Thresholds in standard errors. "Better" needs less, since it only skips a canary that could not be decided anyway.
_BETTER, _WORSE = 1, 2
# A held-out rating counts half as much as one that is this many newer, so that an old rule does not block a new one.
_HALF_LIFE = 32
_FAULT_SHARE = 0.1
_LENGTH_FACTOR, _LENGTH_SLACK = 3, 16
# How far an environment's pass rate may be below the best that any earlier version had.
_PASS_RATE_SLACK = 0.15
# A base model that scores less than this on the general questions shows no loss, whatever a version does.
_MIN_ABILITY = 0.05


@dataclass(frozen=True)
class Behaviour:
    """How a version answered one logged prompt."""

    broken: bool
    repeats: bool
    idle: bool
    # The answer's length. It is None for a tool call or a faulty reply.
    words: int | None
    # It ran out of tokens in its answer, or before that.
    cut_off: bool = False
    ends_in_thought: bool = False
    # Whether it made the calls that were liked or given as a correction. None where that is not asked.
    agrees: bool | None = None


def paired_mean(differences: Sequence[float], weights: Sequence[float] | None = None) -> tuple[float, float]:
    """Returns the weighted mean of paired differences, and its standard error."""
    weights = weights or [1] * len(differences)
    mean, count = fmean(differences, weights), len(differences)
    scatter = math.hypot(*(weight * (each - mean) for each, weight in zip(differences, weights, strict=True)))
    return mean, scatter / sum(weights) * math.sqrt(count / max(count - 1, 1))


def check_ratings(gains: Sequence[float], weights: Sequence[float]) -> Check:
    """Checks the candidate's gains in expected approval over the live version, given newest first."""
    if sum(weights) < MIN_PAIRS / 2 or len(gains) < MIN_PAIRS:
        return Check("ratings", "skipped", f"it needs {MIN_PAIRS} held-out ratings, and has {len(gains)}")
    mean, error = paired_mean(gains, [weight * 0.5 ** (age / _HALF_LIFE) for age, weight in enumerate(weights)])
    gain = f"{100 * mean:+.1f} ± {100 * error:.1f} points"
    text = f"its expected approval on {len(gains)} held-out ratings is {gain} from the live version's"
    return Check("ratings", _result(mean, error), text)


def check_behaviour(
    candidate: Sequence[Behaviour], live: Sequence[Behaviour], kind: str = "held-out", corrected: Sequence[int] = ()
) -> list[Check]:
    """`corrected` has the number of words in each held-out correction that is an answer."""
    if not candidate:
        return [Check("conduct", "skipped", "no conversation is held out yet")]
    if all(
        (a.broken or a.ends_in_thought) and (b.broken or b.ends_in_thought)
        for a, b in zip(candidate, live, strict=True)
    ):
        text = f"on all {len(candidate)} {kind} prompts, both versions were cut off or could not be read"
        return [Check("conduct", "unmet", text)]
    pairs = [(a, b) for a, b in zip(candidate, live, strict=True) if not (a.ends_in_thought and b.ends_in_thought)]
    candidate, live = zip(*pairs, strict=True)
    faults = {
        "valid calls": ("broken", "made a broken tool call"),
        "repetition": ("repeats", "repeated itself"),
        "doing the job": ("idle", "did nothing"),
    }
    if any(each.ends_in_thought for each in (*candidate, *live)):
        faults["finishing thoughts"] = ("ends_in_thought", "was cut off in its thought")
    checks, count = [], len(candidate)
    for name, (fault, what) in faults.items():
        own, other = (sum(getattr(each, fault) for each in side) for side in (candidate, live))
        failed = _is_more_often(own, other, count)
        text = f"it {what} on {own} of {count} {kind} prompts, and the live version on {other}"
        checks.append(Check(name, "failed" if failed else "ok", text))
    answers = [(a.words, b.words) for a, b in pairs if a.words and b.words and not (a.cut_off and b.cut_off)]
    if answers:
        own_length, other_length = map(fmean, zip(*answers, strict=True))
        text = f"its answers have {own_length:.1f} words on average, and the live version's {other_length:.1f}"
        is_sound = _is_about_as_long(own_length, other_length)
        if not is_sound and corrected:
            text += f", and corrections {fmean(corrected):.1f}"
            is_sound = _is_about_as_long(own_length, fmean(corrected))
        checks.append(Check("length", "ok" if is_sound else "failed", text))
    return checks


def _is_about_as_long(one: float, other: float) -> bool:
    return max(one, other) <= _LENGTH_FACTOR * min(one, other) + _LENGTH_SLACK


def check_thinking(pairs: Sequence[tuple[int, int]]) -> Check:
    """`pairs` has the tokens of the candidate's and the live version's thoughts, on prompts with thinking on."""
    if not any(own or other for own, other in pairs):
        return Check("thinking", "skipped", f"neither version thought on any of {len(pairs)} prompts")
    own, other = (sum(not length for length in side) for side in zip(*pairs, strict=True))
    if _is_more_often(own, other, len(pairs)):
        text = f"it did not think on {own} of {len(pairs)} prompts, and the live version on {other}"
        return Check("thinking", "failed", text)
    own_length, other_length = map(fmean, zip(*pairs, strict=True))
    text = (
        f"on {len(pairs)} prompts its thoughts have {own_length:.0f} tokens, and the live version's {other_length:.0f}"
    )
    return Check("thinking", "failed" if other_length > _LENGTH_FACTOR * own_length + _LENGTH_SLACK else "ok", text)


def check_calls(pairs: Sequence[tuple[bool, bool]]) -> Check:
    """`pairs` says whether the candidate and the live version thought their way to each held-out turn's calls."""
    if len(pairs) < MIN_PAIRS:
        return Check("calls", "skipped", f"it needs {MIN_PAIRS} liked or corrected calls, and has {len(pairs)}")
    own, other = map(sum, zip(*pairs, strict=True))
    text = f"it makes {own} of {len(pairs)} held-out calls that were liked or corrected, and the live version {other}"
    return Check("calls", _result(*paired_mean([a - b for a, b in pairs])) if own or other else "skipped", text)


def check_ability(candidate: Sequence[float], base: Sequence[float], live: Sequence[float], max_drop: float) -> Check:
    """Checks the probabilities of right answers. The limit is set by the base model, so that losses cannot add up."""
    own, first, present = map(fmean, (candidate, base, live))
    failed = first - own > max_drop and own < present - max_drop / 5
    text = f"it gets {own:.0%} on {len(base)} general questions, the live version {present:.0%} and the base model "
    if first < _MIN_ABILITY and not failed:
        return Check("ability", "skipped", f"{text}{first:.0%}, which is too little to show a loss")
    return Check("ability", "failed" if failed else "ok", f"{text}{first:.0%}")


def check_tasks(name: str, pairs: Sequence[tuple[bool, bool]], best: float) -> Check:
    """`pairs` says whether the candidate and the live version passed each task. `best` is the best earlier rate."""
    if len(pairs) < MIN_PAIRS:
        return Check(name, "skipped", f"{len(pairs)} test tasks could be scored, and it takes {MIN_PAIRS}")
    own, other = map(fmean, zip(*pairs, strict=True))
    result, text = _result(*paired_mean([a - b for a, b in pairs])), f"it passes {own:.0%} of {len(pairs)} test tasks"
    if own < min(best - _PASS_RATE_SLACK, other):
        return Check(name, "failed", f"{text}, where an earlier version passed {best:.0%}")
    return Check(name, result if own or other else "skipped", f"{text}, and the live version {other:.0%}")


def check_must_pass(name: str, pairs: Sequence[tuple[bool | None, bool | None]]) -> Check:
    """`pairs` says whether the candidate and the live version passed each case, or None if it was not scored."""
    failed = [number for number, (own, _) in enumerate(pairs) if not own]
    if not failed:
        return Check(name, "ok", f"it passes all {len(pairs)} must-pass cases")
    lost = sum(own is False and other is True for own, other in pairs)
    text = f"it fails {len(failed)} of {len(pairs)} must-pass cases, of which the live version passes {lost}"
    return Check(name, "failed" if lost else "unmet", text)


def offline_verdict(checks: Sequence[Check]) -> tuple[GateVerdict, str]:
    def describe(*results: CheckResult) -> str:
        return "; ".join(f"{check.name}: {check.text}" for check in checks if check.result in results)

    if failures := describe("failed"):
        return "rejected", failures
    if unmet := describe("unmet"):
        return "held", unmet
    # That a version still thinks says nothing of its answers.
    if all(check.result == "skipped" or check.name == "thinking" for check in checks):
        return "held", f"no check of its answers could be made: {describe('skipped')}"
    return "passed", describe("better") or "no check found it worse, and none found it better"


def _is_more_often(own: int, other: int, count: int) -> bool:
    return own - other >= min(2, count) and own - other > _FAULT_SHARE * count


def _result(mean: float, error: float) -> CheckResult:
    return "failed" if mean < -_WORSE * error else "better" if mean > _BETTER * error else "ok"
