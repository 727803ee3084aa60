"""Ends a run: examines its version, and stores it with the run's outcome in one transaction."""

import shutil
from collections.abc import Callable
from dataclasses import replace

from _pawl_control import ErasureManager
from _pawl_control.release import ReleaseController
from _pawl_core import Json, Lesson, PawlError, Version, VersionState
from _pawl_core.config import Config
from _pawl_learner.evaluation.evaluator import UNEXAMINED, OfflineEvaluator
from _pawl_learner.model.policy import Policy
from _pawl_learner.samples.builder import TurnReader
from _pawl_learner.samples.select import Selection
from _pawl_store import Lease, Store


class ErasedError(PawlError):
    """Something that the run was using has been erased."""


def unexamined(config: Config, store: Store, agent: str) -> Version | None:
    """A head that the offline gate could not finish with."""
    head = store.registry.version(agent, store.registry.state(agent).head)
    waits = head and head.state is VersionState.CANDIDATE and head.evidence.get("gate", {}).get("verdict") == UNEXAMINED
    return head if waits and config.gated else None


class Publisher:
    def __init__(self, config: Config, store: Store, erasure_manager: ErasureManager) -> None:
        self._config = config
        self._store = store
        self._erasure_manager = erasure_manager
        self._evaluator = OfflineEvaluator(config, store)

    def examined(self, policy: Policy, version: Version, reader: TurnReader, newly_held_out: set[str]) -> Version:
        if not self._config.gated:
            return version
        agent, erasure_manager = version.agent, self._erasure_manager
        against = (
            erasure_manager.fallback(agent)
            if erasure_manager.serves_doomed(agent)
            else self._store.registry.state(agent).live
        )
        held_out = sorted(newly_held_out.union(self._store.training_queue.held_out(agent)), reverse=True)
        exam = self._evaluator.examine(policy, version, against, reader, held_out[: self._config.gate.held_out_ratings])
        return replace(version, evidence=version.evidence | {"gate": exam})

    def publish(
        self,
        lease: Lease,
        version: Version,
        selection: Selection,
        mastered: list[Lesson],
        check_erasures: Callable[[], None],
    ) -> None:
        store = self._store
        with store.transaction():
            check_erasures()
            version = self._placed(version)
            # Otherwise they stay new, for the line that was chosen meanwhile.
            if store.registry.state(version.agent).head == version.parent:
                rejected = version.state is VersionState.REJECTED
                self._settle(lease, selection, f"the gate rejected {version.name}" if rejected else None)
            store.registry.publish(version, selection.trained_on)
            for lesson in mastered:
                store.lessons.retire(lesson, version.name)
            self._finish(lease, version)
        self._follow_up(version.agent)

    def republish(self, lease: Lease, version: Version) -> None:
        """For a version that is stored already, and has been examined again."""
        store = self._store
        with store.transaction():
            head = unexamined(self._config, store, version.agent)
            if not head or head.name != version.name:
                raise PawlError(f"another version was chosen while {version.name} was examined")
            version = self._placed(version)
            store.registry.place(version, version.state, version.reason, version.evidence)
            self._finish(lease, version)
        self._follow_up(version.agent)

    def skip(self, lease: Lease, selection: Selection, reason: str, metrics: Json) -> None:
        """Ratings that were sound stay open to replay, but start no further run by themselves."""
        with self._store.transaction():
            self._settle(lease, selection, reason)
            self._store.runs.finish(lease, "skipped", reason=reason, metrics=metrics)
            self._erasure_manager.conclude_rebuild(lease.run.agent)
        self._erasure_manager.remove_files()

    def discard(self, version: Version) -> None:
        """Deletes its files, unless it was stored after all."""
        if not self._store.registry.version(version.agent, version.name):
            shutil.rmtree(self._config.adapter_path(version.adapter), ignore_errors=True)

    def _placed(self, version: Version) -> Version:
        line, exam = self._store.registry.state(version.agent), version.evidence.get("gate")
        state, reason = VersionState.CANDIDATE, None
        if exam and exam["verdict"] == "rejected":
            state, reason = VersionState.REJECTED, exam["reason"]
        elif line.head not in (version.parent, version.name):
            reason = "the operator chose another version, or one was rolled back, while this one trained"
        elif exam and exam["verdict"] != "passed":
            reason = exam["reason"]
        elif self._erasure_manager.serves_doomed(version.agent):
            reason = "waiting until all that was not erased has been learned again"
        elif exam:
            state = VersionState.PASSED
        elif self._config.learner.promote == "manual":
            reason = 'waiting for the operator, since learner.promote is "manual"'
        elif line.pinned:
            reason = f"waiting for the operator, since {line.live} is pinned"
        else:
            state = VersionState.STAGED
        return replace(version, state=state, reason=reason)

    def _settle(self, lease: Lease, selection: Selection, why_unlearned: str | None) -> None:
        ratings, agent = self._store.training_queue, lease.run.agent
        reasons = dict.fromkeys(selection.learnable, why_unlearned) if why_unlearned else {}
        circumstances = dict.fromkeys(selection.reasons.keys() - selection.held_out, selection.circumstances)
        replayable = selection.learnable | selection.withheld
        ratings.mark_consumed(lease.run.id, selection.seen, reasons | selection.reasons, replayable, circumstances)
        held_out = ratings.held_out(agent)
        ratings.release(held_out[self._config.gate.held_out_ratings if self._config.gated else 0 :])

    def _finish(self, lease: Lease, version: Version) -> None:
        store = self._store
        if exam := version.evidence.get("gate"):
            store.decisions.add(version.agent, version.name, exam["verdict"], exam["reason"], exam)
        store.runs.finish(lease, "done", version=version.name, reason=version.reason, metrics=version.evidence)
        self._erasure_manager.conclude_rebuild(version.agent)

    def _follow_up(self, agent: str) -> None:
        self._erasure_manager.remove_files()
        ReleaseController(self._config, self._store).review(agent)
