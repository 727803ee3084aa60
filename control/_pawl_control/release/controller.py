"""Carries out the verdicts. The leading gateway asks for this all the time, and a learner after each run."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from _pawl_control.release.canary_rules import Action, Span, Trial, Verdict, has_slipped, judge_canary, judge_challenge
from _pawl_control.release.commands import roll_back
from _pawl_control.release.evidence import Evidence
from _pawl_control.release.guardrails import guardrails_of
from _pawl_control.release.statistics import Arm
from _pawl_core import TEACHER, Canary, Version, VersionState
from _pawl_core.config import Config
from _pawl_store import Store, Watch

Change: TypeAlias = Callable[[], None]

# The record already speaks for a challenger, and an even split decides soonest.
_CHALLENGE_SHARE = 0.5


def judge(config: Config, evidence: Evidence, canary: Canary) -> tuple[Trial, Verdict]:
    trial = evidence.trial(canary)
    return trial, (judge_challenge if canary.challenge else judge_canary)(trial, config.gate)


class ReleaseController:
    def __init__(self, config: Config, store: Store) -> None:
        self._config = config
        self._store = store
        self._registry = store.registry

    def review(self, agent: str) -> None:
        """Evidence is read outside any transaction, and acted on only if the line has not changed meanwhile."""
        while change := self._next_change(evidence := Evidence(self._config, self._store, agent)):
            with self._store.transaction():
                if evidence.is_current():
                    change()

    def _next_change(self, evidence: Evidence) -> Change | None:
        canary, passed = evidence.canary, evidence.passed
        if canary and (change := self._judge(evidence, canary)):
            return change
        if not (obstacle := self._obstacle(evidence)):
            if challenge := self._watch(evidence):
                return challenge
            obstacle = "waiting for the operator to approve it" if self._config.gate.approve_by_hand else None
        if passed and not obstacle:
            return self._advance(evidence, passed)
        if passed and passed.reason != obstacle:
            return partial(self._registry.place, passed, VersionState.PASSED, obstacle)
        return None

    def _obstacle(self, evidence: Evidence) -> str | None:
        if evidence.line.pinned:
            return f"waiting, since {evidence.line.live} is pinned"
        if evidence.canary:
            return f"waiting for the canary of {evidence.canary.version} to end"
        if staged := self._registry.in_state(evidence.line.name, VersionState.STAGED):
            return f"waiting for {staged.name} to go live"
        return None if self._config.gated else 'waiting for the operator, since learner.promote is not "gated"'

    def _advance(self, evidence: Evidence, passed: Version) -> Change:
        """Guardrails are measured on traffic, so with any of them there is always a canary."""
        guarded = any(guardrails_of(self._config.agents[passed.agent].guardrails))
        if evidence.quiet and evidence.favours(passed) and not guarded:
            reason = "ratings are too few for a canary, and the offline gate found it better"
            return partial(self._registry.place, passed, VersionState.STAGED, reason)
        share = self._config.gate.canary_share
        reason = f"it passed the offline gate, and gets {share:.0%} of conversations until they show it to be no worse"
        return partial(self._registry.start_canary, passed.agent, passed.name, share, reason)

    def _judge(self, evidence: Evidence, canary: Canary) -> Change | None:
        registry, version = self._registry, self._registry.version(canary.agent, canary.version)
        if version and version.base_model != self._config.engine.model:
            return partial(registry.end_canary, canary.agent, "engine.model has changed")
        trial, verdict = judge(self._config, evidence, canary)
        if verdict.action is Action.WAIT or (verdict.action is Action.PROMOTE and not self._is_serving(version)):
            return None
        return partial(self._conclude, evidence, canary, trial, verdict)

    def _conclude(self, evidence: Evidence, canary: Canary, trial: Trial, verdict: Verdict) -> None:
        store, agent, figures = self._store, canary.agent, trial.figures()
        match verdict.action:
            case Action.PROMOTE if canary.challenge:
                roll_back(
                    store,
                    agent,
                    canary.version,
                    f"{canary.version} did better: {verdict.reason}",
                    figures,
                    by_gate=True,
                )
            case Action.PROMOTE:
                store.registry.go_live(agent, canary.version, verdict.reason, figures)
            case Action.ROLL_BACK if evidence.logged_as(evidence.line.live) == TEACHER:
                # A student that is not yet as good as its teacher has done nothing wrong, and goes on learning.
                store.registry.end_canary(agent, verdict.reason, VersionState.ROLLED_BACK)
                figures |= {"live": evidence.line.live, "quarantined": 0}
                store.decisions.add(agent, canary.version, "rolled_back", verdict.reason, figures)
            case Action.ROLL_BACK:
                roll_back(store, agent, evidence.line.live, verdict.reason, figures, by_gate=True)
            case _:
                store.registry.end_canary(agent, verdict.reason)
                store.decisions.add(agent, canary.version, "gave_way", verdict.reason, figures)

    def _watch(self, evidence: Evidence) -> Change | None:
        """Compares the live version's ratings with the best that an earlier one had."""
        agent, traffic = evidence.line.name, self._store.canary_traffic
        watch = traffic.watch(agent, evidence.line.revision or "")
        if not (spans := list(evidence.spans(watch.since))):
            return None
        present, *earlier = spans
        if watch.best and watch.best["version"] not in (span.version for span in spans):
            earlier.append(Span(watch.best["version"], Arm(*watch.best["ratings"])))
        best = max(earlier, key=lambda span: span.floor, default=None)
        if best and (slip := has_slipped(present.ratings, best)):
            return partial(self._challenge, evidence, watch, best.version, slip)
        best = best if best and best.floor > present.floor else present
        if (record := {"version": best.version, "ratings": list(best.ratings)}) != watch.best:
            traffic.set_watch(replace(watch, best=record))
        return None

    def _challenge(self, evidence: Evidence, watch: Watch, name: str, slip: str) -> None:
        """However it ends, the old record has been used up."""
        self._store.canary_traffic.set_watch(replace(watch, since=time.time(), best=None))
        if name in evidence.served():
            reason = f"{slip}, so the two now share the traffic"
            self._registry.start_canary(watch.agent, name, _CHALLENGE_SHARE, reason, challenge=True)

    @staticmethod
    def _is_serving(version: Version | None) -> bool:
        return version is None or version.state is VersionState.CANARY
