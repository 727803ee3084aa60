"""Reads the evidence for release decisions from the store. It is read afresh, so late and changed ratings count."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean

from _pawl_control.release.canary_rules import (
    SPAN_RATINGS,
    Action,
    Span,
    Trial,
    Verdict,
    judge_canary,
    judge_challenge,
    judge_student,
)
from _pawl_control.release.guardrails import guardrails_of
from _pawl_control.release.rater_caps import arm_of, arms_of, errors_of
from _pawl_control.release.shadow_rules import MAX_PAIRS, Plan, plan_takeover, share_reaching
from _pawl_control.release.statistics import Arm
from _pawl_core import BASE, TEACHER, Canary, Version, VersionState
from _pawl_core.config import Config
from _pawl_store import Pair, Rating, Store, gate_report, lifecycle

DAY = 86_400
_LATEST_RATINGS = 5000


class Evidence:
    """A snapshot of one agent's versions and ratings."""

    def __init__(self, config: Config, store: Store, agent: str) -> None:
        self._config = config
        self._store = store
        self._agent = agent
        self._trust = store.raters.trust(agent)
        self.state = store.registry.state(agent)
        self.canary = store.registry.canaries().get(agent)
        self.passed = store.registry.in_state(agent, VersionState.PASSED)
        self.shadow = store.registry.in_state(agent, VersionState.SHADOW)
        self.outgoing = store.registry.outgoing(agent)
        self._pairs: dict[str, list[Pair]] = {}

    def is_current(self) -> bool:
        now = Evidence(self._config, self._store, self._agent)
        return (now.state, now.canary, now.passed, now.shadow) == (self.state, self.canary, self.passed, self.shadow)

    @property
    def teacher_serves(self) -> bool:
        return self.logged_as(self.state.live) == TEACHER

    @property
    def needs_shadow(self) -> bool:
        """Whether what serves is a teacher or of an earlier base model, which the offline gate cannot run."""
        return self.logged_as(self.state.live) != self.state.live

    def pairs(self, version: str) -> list[Pair]:
        """Returns the latest pairs in shadow of the version and its ancestors."""
        if version not in self._pairs:
            line = self._store.lineage.ancestors(self._agent, version)
            self._pairs[version] = self._store.shadow_pairs.latest(self._agent, line, MAX_PAIRS, self._trust)
        return self._pairs[version]

    def own_pairs(self, version: str) -> list[Pair]:
        return [each for each in self.pairs(version) if each.version == version]

    def plan(self, version: str) -> Plan:
        """Returns how much the version can take over from what serves."""
        served_by = self.logged_as(self.state.live)
        uses_tools = self._store.shadow_pairs.uses_tools(self._agent, served_by)
        rated: defaultdict[str, list[Rating]] = defaultdict(list)
        for each in self._latest:
            if each.version == served_by and self._trust.weight(each) > 0.5:
                rated[each.interaction].append(each)
        approvals = {name: fmean(each.approval for each in own) for name, own in rated.items()}
        return plan_takeover(self.pairs(version), approvals, version, self._config.gate.max_loss, uses_tools=uses_tools)

    def sure_share(self, canary: Canary) -> float:
        """Returns the share of steps that a student is expected to be sure of, under its present thresholds."""
        return share_reaching(self.own_pairs(canary.version), canary.thresholds or {})

    @cached_property
    def quiet(self) -> bool:
        """Whether the agent's ratings over the last `canary_days` have an effective count below `quiet_ratings`."""
        gate = self._config.gate
        recent = [each for each in self._latest if each.created > time.time() - gate.canary_days * DAY]
        return self._arm(recent).weight < gate.quiet_ratings

    def favours(self, version: Version | None) -> bool:
        """Whether the offline gate found the version better than the live one. It cannot compare with a teacher.

        Against a version of an earlier base model, having passed in shadow counts instead.
        """
        if self.outgoing:
            return version is not None and self.plan(version.name).is_whole
        report, live = gate_report(version), self.state.live
        return report is not None and report.favoured and report.against == live and self.logged_as(live) != TEACHER

    def reviewed(self) -> lifecycle.Reviewed:
        """Returns the event that decides whether the passed version gets traffic now."""
        gate, staged = self._config.gate, self._store.registry.in_state(self._agent, VersionState.STAGED)
        return lifecycle.Reviewed(
            pinned=self.state.live if self.state.pinned else None,
            canary=self.canary.version if self.canary and not self.canary.by_parts else None,
            staged=staged.name if staged else None,
            gated=self._config.gated,
            approve_by_hand=gate.approve_by_hand,
            quiet=self.passed is not None and self.quiet,
            favoured=self.favours(self.passed),
            has_guardrails=any(guardrails_of(self._config.agents[self._agent].guardrails)),
            canary_share=gate.canary_share,
            needs_shadow=self.needs_shadow,
            shadow=self.shadow.name if self.shadow else None,
        )

    def logged_as(self, version: str) -> str:
        """Returns the version's name in the log, where a teacher or an outgoing version answers for the base model."""
        if version == BASE and self.outgoing:
            return self.outgoing.name
        settings = self._config.agents.get(self._agent)
        return TEACHER if version == BASE and settings and settings.teacher else version

    def judge(self, canary: Canary) -> tuple[Trial, Verdict]:
        """Returns the canary's measurements so far, and the verdict on them."""
        limits = self._config.agents[self._agent].guardrails
        ratings = self._trust.counted(self._store.ratings.in_canary(canary.id))
        # Students follow one another sooner than ratings can show a loss, so all their ratings count as this one's.
        for earlier in canary.follows:
            theirs = self._trust.counted(self._store.ratings.in_canary(earlier))
            ratings += [each if each.version == TEACHER else replace(each, version=canary.version) for each in theirs]
        replies = self._store.canary_traffic.in_canary(canary.id, [*limits.max_call_rate, *limits.min_call_rate])
        sides = (self.logged_as(canary.version), self.logged_as(self.state.live))
        own, others = ([reply for reply in replies if reply.version == side] for side in sides)
        own_ratings, other_ratings = ([each for each in ratings if each.version == side] for side in sides)
        trial = Trial(
            ratings=arms_of(own_ratings, other_ratings, self._trust, self._config.raters),
            errors=errors_of(own, others),
            guardrails=[guardrail.read(own, others) for guardrail in guardrails_of(limits)],
            days=(time.time() - canary.started) / DAY,
            # The operator gave it this canary against a teacher, so it keeps its turn however few rate.
            quiet=self.quiet and sides[1] != TEACHER,
            favoured=not canary.by_operator and self.favours(self._store.registry.version(self._agent, canary.version)),
            successor=self.passed is not None and not self._config.gate.approve_by_hand and sides[1] != TEACHER,
        )
        if canary.by_parts:
            return trial, judge_student(trial, self._config.gate.max_loss, self.sure_share(canary) * canary.share)
        verdict = (judge_challenge if canary.challenge else judge_canary)(trial, self._config.gate)
        if verdict.action is Action.PROMOTE and sides[1] == TEACHER:
            return trial, Verdict(Action.WAIT, f"{verdict.reason}; only `pawl promote` replaces a hosted model")
        return trial, verdict

    def spans(self, since: float) -> Iterator[Span]:
        """Yields the ratings of the versions that have served, newest first, pooled into large enough spans."""
        by_version: defaultdict[str, list[Rating]] = defaultdict(list)
        for each in self._latest:
            if each.revision == self.state.revision and each.created > since and not each.pinned:
                by_version[each.version].append(each)
        names, pooled = [], []
        for name in self.served():
            if not by_version:
                return
            names.append(name)
            pooled += by_version.pop(self.logged_as(name), [])
            if len(pooled) >= SPAN_RATINGS and (arm := self._arm(pooled)).weight:
                yield Span(names[0], arm)
                names, pooled = [], []

    def served(self) -> Iterator[str]:
        yield self.state.live
        yield from self._store.registry.predecessors(self._agent)

    @cached_property
    def _latest(self) -> list[Rating]:
        limit = max(_LATEST_RATINGS, 2 * self._config.gate.quiet_ratings)
        return self._trust.counted(self._store.ratings.latest(self._agent, limit))

    def _arm(self, ratings: Sequence[Rating]) -> Arm:
        return arm_of(ratings, self._trust, self._config.raters)
