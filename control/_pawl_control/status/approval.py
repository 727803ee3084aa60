"""Reports whether approval is rising or falling. The gate does not use this; it has a stricter test."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from _pawl_control.release.rater_caps import arm_of
from _pawl_control.release.statistics import Arm
from _pawl_core import CONSOLE_USER, NO_PLAYBOOK, PLAYGROUND_PREFIX, TEACHER, Json, wilson_interval
from _pawl_core.config import Config
from _pawl_store import Rating, Store

_LATEST_RATINGS = 5000
# Versions that served in a row are pooled until they have this many ratings.
_MIN_POOLED = 20


@dataclass(frozen=True)
class Approval:
    ratings: int
    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, approvals: Sequence[float]) -> Self:
        """Returns the mean with Wilson's 95% interval, which assumes independent ratings."""
        return cls(len(approvals), *wilson_interval(approvals))


def trend(earlier: Approval, later: Approval) -> str:
    """Returns "rising", "falling" or "unclear", by Newcombe's interval for the difference."""
    gain = later.mean - earlier.mean
    if gain > math.hypot(later.mean - later.low, earlier.high - earlier.mean):
        return "rising"
    return "falling" if -gain > math.hypot(later.high - later.mean, earlier.mean - earlier.low) else "unclear"


def approval_by_version(config: Config, store: Store, agent: str, live: str) -> Json:
    """`live` is the version's name in the log. Reviewers pick hard cases, so their ratings are counted apart."""
    by_version: defaultdict[str, list[float]] = defaultdict(list)
    with_prompts: defaultdict[str, list[float]] = defaultdict(list)
    from_users: defaultdict[str, list[Rating]] = defaultdict(list)
    reviewed = []
    for each in store.ratings.latest(agent, _LATEST_RATINGS):
        if each.user == CONSOLE_USER and not each.conversation.startswith(PLAYGROUND_PREFIX):
            reviewed.append(each.approval)
            continue
        from_users[each.version].append(each)
        if each.source == "user":
            by_version[each.version].append(each.approval)
            with_prompts[_named(each.version, each.playbook)].append(each.approval)
    line, prompts = dict.fromkeys([live, *store.registry.predecessors(agent), TEACHER]), _prompts_served(store, agent)
    served = [name for version in line for prompt in prompts if (name := _named(version, prompt)) in with_prompts]
    versions = {name: vars(Approval.of(approvals)) for name, approvals in by_version.items()}
    found = _summarise(served, with_prompts)
    if apart := Approval.of(reviewed) if reviewed else None:
        found["summary"] += f" Counted apart: {_ratings(apart)} in the console, with an approval of {apart.mean:.0%}."
    trust = store.raters.trust(agent)
    weighted = {name: _figures(arm_of(trust.counted(own), trust, config.raters)) for name, own in from_users.items()}
    return {"versions": versions, "weighted": weighted, "reviewed": apart and vars(apart), **found}


def _prompts_served(store: Store, agent: str) -> list[str]:
    """The live prompt and those that it took over from, newest first."""
    replaced = {each.name: each.replaced for each in store.playbooks.of(agent)}
    names = [store.playbooks.live(agent)]
    while names[-1] != NO_PLAYBOOK:
        names.append(replaced.pop(names[-1], None) or NO_PLAYBOOK)
    return names


def _named(version: str, prompt: str) -> str:
    return version if prompt == NO_PLAYBOOK else f"{version} with {prompt}"


def _figures(arm: Arm) -> Json:
    """The approval as the gate and the report weigh it."""
    return {"ratings": round(arm.size), "raters": arm.people, "mean": arm.mean if arm.weight else None}


def _summarise(served: list[str], by_version: dict[str, list[float]]) -> Json:
    """Compares the newest versions' approval with the oldest ones'. `served` is newest first."""
    if not served:
        return {
            "trend": "unrated",
            "summary": "No reply of the live version or those before it has been rated by a user yet.",
        }

    def pooled(names: list[str]) -> tuple[int, Approval, str]:
        approvals: list[float] = []
        for count, name in enumerate(names, 1):
            if len(approvals := approvals + by_version[name]) >= _MIN_POOLED or count == len(names):
                break
        span = " to ".join(sorted({names[0], name}, key=served.index, reverse=True))
        return count, (found := Approval.of(approvals)), f"{found.mean:.0%} under {span} ({_ratings(found)})"

    # The earliest is always left to compare with.
    used, later, now = pooled(served[:-1] or served)
    if not (rest := served[used:]):
        return {"trend": "unclear", "summary": f"Approval is {now}. No other version's ratings can be compared yet."}
    _, earlier, then = pooled(rest[::-1])
    sentences = {
        "rising": f"Approval has risen to {now}, from {then}.",
        "falling": f"Approval has fallen to {now}, from {then}.",
        "unclear": f"Approval is {now}, and was {then}. That is no clear change.",
    }
    return {"trend": (direction := trend(earlier, later)), "summary": sentences[direction]}


def _ratings(approval: Approval) -> str:
    return f"{approval.ratings:,} rating{'s' * (approval.ratings != 1)}"
