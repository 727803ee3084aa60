"""Gathers what the verdicts need from the store. It is read anew each time, so late and changed ratings count."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from statistics import fmean

from _pawl_control.release.canary_rules import SPAN_RATINGS, Arms, Span, Trial
from _pawl_control.release.guardrails import guardrails_of
from _pawl_control.release.rater_caps import arm_of, summed
from _pawl_control.release.statistics import Arm
from _pawl_core import BASE, TEACHER, Canary, Version, VersionState
from _pawl_core.config import Config
from _pawl_store import Rating, Store, TrafficRow

DAY = 86_400
_LATEST_RATINGS = 5000


class Evidence:
    """About one agent, at one moment."""

    def __init__(self, config: Config, store: Store, agent: str) -> None:
        self._config = config
        self._store = store
        self._agent = agent
        self._trust = store.raters.trust(agent)
        self.line = store.registry.state(agent)
        self.canary = store.registry.canaries().get(agent)
        self.passed = store.registry.in_state(agent, VersionState.PASSED)

    def is_current(self) -> bool:
        now = Evidence(self._config, self._store, self._agent)
        return (now.line, now.canary, now.passed) == (self.line, self.canary, self.passed)

    @cached_property
    def quiet(self) -> bool:
        """Over the time that a canary may take, the agent's raters were worth fewer than `quiet_ratings`."""
        gate = self._config.gate
        recent = [each for each in self._latest if each.created > time.time() - gate.canary_days * DAY]
        return self._arm(recent).weight < gate.quiet_ratings

    def favours(self, version: Version | None) -> bool:
        """The offline gate cannot compare a version with a teacher."""
        exam = version.evidence.get("gate", {}) if version and self.logged_as(self.line.live) != TEACHER else {}
        return bool(exam.get("favoured")) and exam["against"] == self.line.live

    def logged_as(self, version: str) -> str:
        """An agent's teacher answers in place of the base model."""
        settings = self._config.agents.get(self._agent)
        return TEACHER if version == BASE and settings and settings.teacher else version

    def trial(self, canary: Canary) -> Trial:
        limits = self._config.agents[self._agent].guardrails
        opinions = self._trust.admitted(self._store.ratings.in_canary(canary.id))
        replies = self._store.canary_traffic.in_canary(canary.id, [*limits.max_call_rate, *limits.min_call_rate])
        sides = (self.logged_as(canary.version), self.logged_as(self.line.live))
        own, others = ([reply for reply in replies if reply.version == side] for side in sides)
        return Trial(
            ratings=Arms(*(self._arm([each for each in opinions if each.version == side]) for side in sides)),
            errors=Arms(_errors(own), _errors(others)),
            guardrails=[guardrail.read(own, others) for guardrail in guardrails_of(limits)],
            days=(time.time() - canary.started) / DAY,
            # Only a canary can replace a teacher, so it keeps its turn however few rate.
            quiet=self.quiet and sides[1] != TEACHER,
            favoured=self.favours(self._store.registry.version(self._agent, canary.version)),
            successor=self.passed is not None and not self._config.gate.approve_by_hand,
        )

    def spans(self, since: float) -> Iterator[Span]:
        """From the live version back, as far as the latest ratings reach."""
        by_version: defaultdict[str, list[Rating]] = defaultdict(list)
        for each in self._latest:
            if each.revision == self.line.revision and each.created > since and not each.pinned:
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
        yield self.line.live
        yield from self._store.registry.predecessors(self._agent)

    @cached_property
    def _latest(self) -> list[Rating]:
        limit = max(_LATEST_RATINGS, 2 * self._config.gate.quiet_ratings)
        return self._trust.admitted(self._store.ratings.latest(self._agent, limit))

    def _arm(self, opinions: Sequence[Rating]) -> Arm:
        return arm_of(opinions, self._trust, self._config.raters)


def _errors(replies: Iterable[TrafficRow]) -> Arm:
    by_asker: defaultdict[tuple[str, str], list[bool]] = defaultdict(list)
    for reply in replies:
        by_asker[reply.asker].append(reply.faulty)
    return summed(Arm.of_rater(len(faults), fmean(faults)) for faults in by_asker.values())
