"""One run: select, practise, train, check and publish."""

import secrets
import shutil
import time
from collections import Counter
from dataclasses import asdict
from itertools import chain, islice
from random import Random

from pawl_core._config import Config
from pawl_core._errors import PawlError
from pawl_core._records import Json, Probe, Run, Version, VersionState
from pawl_core._store import Store
from pawl_core._store.registry import Line
from pawl_core._store.runs import Lease, LeaseLostError
from pawl_environments._course import Course
from pawl_learner import _checkpoints as checkpoints
from pawl_learner import _recipe as recipe
from pawl_learner._batching import TooLargeError
from pawl_learner._checks import refusal
from pawl_learner._crew import Crew
from pawl_learner._packing import packed_size
from pawl_learner._practice.opening import coaching, courses_of, recipe_name
from pawl_learner._probe import make_probe
from pawl_learner._selection import Selection, select
from pawl_learner._trainer import Trainer, Update
from pawl_learner._turns import TurnReader


class Learner:
    def __init__(self, config: Config, store: Store, crew: Crew) -> None:
        self._config = config
        self._store = store
        self._crew = crew

    def run(self, lease: Lease) -> None:
        config, line = self._config, self._store.registry.line(lease.run.agent)
        vocabulary, limit = self._crew.policy.vocabulary, config.learner.max_sample_tokens
        reader = TurnReader(self._store, vocabulary, config.engine.model, line.revision or "", limit)
        selection = self._select(line, reader)
        while True:
            try:
                return self._learn(lease, line, selection, reader)
            except TooLargeError as error:
                # It may have been the text that calibrates the rate. The next try must still be a smaller one.
                sizes = [packed_size([sample]) for sample in selection.samples + selection.watched]
                practises = config.agents[line.name].practice is not None
                reader.leave_out(error.tokens if practises else min(error.tokens, max(sizes)))
                had_ratings, selection = bool(selection.samples), self._select(line, reader)
                if had_ratings and not selection.samples:
                    # The fault may well be the machine's, so the ratings stay new.
                    advice = "free some, or raise learner.memory_share"
                    raise PawlError(f"out of memory on one sample of {error.tokens} tokens; {advice}") from None

    def _select(self, line: Line, reader: TurnReader) -> Selection:
        # The same ratings, in the same order, make the same version.
        rng = Random(f"{line.name} {line.versions_made}")
        return select(self._store.ratings, reader, line.name, line.revision or "", self._config.learner, rng)

    def _learn(self, lease: Lease, line: Line, selection: Selection, reader: TurnReader) -> None:
        metrics: Json = {
            "new": len(selection.learnable),
            "replayed": selection.replayed,
            "imported": len(selection.trained_on & reader.imported),
            "left_out": dict(Counter(selection.reasons.values())),
            "backlog": self._store.ratings.backlog(line.name) - len(selection.seen),
        }
        trainer = self._resume(line)
        if courses := courses_of(self._config, self._store, line.name, selection.samples):
            update = self._practise(line, trainer, selection, courses, reader.max_tokens, metrics)
        else:
            update = trainer.train(selection.samples, selection.watched) if selection.samples else None
        if update is None:
            self._skip(lease, selection, _why_nothing_was_learned(metrics), metrics)
            return

        probe = make_probe(self._crew.policy)
        metrics |= asdict(update)
        if reason := refusal(update, probe, self._config.learner.max_kl):
            self._skip(lease, selection, reason, metrics)
        else:
            self._publish(lease, self._new_version(lease.run, line, metrics, probe), trainer, selection)

    def _practise(
        self, line: Line, trainer: Trainer, selection: Selection, courses: list[Course], max_tokens: int, metrics: Json
    ) -> Update | None:
        """Trains on episodes and ratings together. Ratings are learned even if no episode can be played."""
        update, policy = None, self._crew.policy
        with coaching(self._config, self._store, line.name, courses, policy, trainer.practice, max_tokens) as coach:
            lessons = coach.lessons()
            if (first := list(islice(lessons, 1))) or selection.samples:
                update = trainer.train(selection.samples, selection.watched + coach.watched, chain(first, lessons))
        trainer.practice, metrics["practice"] = coach.memory.saved(), coach.tally.metrics()
        if update is None and not coach.tally.passes:
            raise PawlError(f"no episode could be scored: {'; '.join(coach.tally.missing)}")
        return update

    def _resume(self, line: Line) -> Trainer:
        """A trainer at the agent's head."""
        settings, policy = self._config.learner, self._crew.policy
        trainer = Trainer(
            policy,
            max_kl=settings.max_kl,
            batch_size=settings.batch_size,
            rating_noise=settings.rating_noise,
            gradient=self._crew.summed_gradient,
        )
        if head := self._store.registry.version(line.name, line.head):
            checkpoints.load(policy, trainer, self._config.adapter_path(head.adapter))
        else:
            policy.reset()
        return trainer

    def _publish(self, lease: Lease, version: Version, trainer: Trainer, selection: Selection) -> None:
        store, folder = self._store, self._config.adapter_path(version.adapter)
        checkpoints.save(self._crew.policy, trainer, folder)
        try:
            with store.transaction():
                version = store.registry.publish(version, selection.trained_on, expected_head=version.parent)
                store.ratings.settle(lease.run.id, selection.seen, selection.reasons, selection.learnable)
                store.runs.finish(lease, "done", version=version.name, reason=version.reason, metrics=version.evidence)
        except LeaseLostError:
            shutil.rmtree(folder)
            raise

    def _new_version(self, run: Run, line: Line, evidence: Json, probe: Probe) -> Version:
        name = self._store.registry.reserve_name(run.agent)
        practice, recipes = self._config.agents[run.agent].practice, [recipe.NAME] if evidence["new"] else []
        if practice and evidence.get("practice", {}).get("batches"):
            recipes.append(recipe_name(practice))
        manual = self._config.learner.promote == "manual"
        return Version(
            agent=run.agent,
            name=name,
            parent=line.head,
            state=VersionState.CANDIDATE if manual else VersionState.STAGED,
            reason='waiting for the operator, since learner.promote is "manual"' if manual else None,
            adapter=f"{run.agent}-{name}-{secrets.token_hex(4)}",
            base_model=self._config.engine.model,
            revision=line.revision or "",
            recipe="+".join(recipes),
            evidence=evidence,
            probe=probe,
            run=run.id,
            created=time.time(),
        )

    def _skip(self, lease: Lease, selection: Selection, reason: str, metrics: Json) -> None:
        """Ratings that were sound stay open to replay, but start no further run by themselves."""
        reasons = dict.fromkeys(selection.learnable, reason) | selection.reasons
        with self._store.transaction():
            self._store.ratings.settle(lease.run.id, selection.seen, reasons, selection.learnable)
            self._store.runs.finish(lease, "skipped", reason=reason, metrics=metrics)


def _why_nothing_was_learned(metrics: Json) -> str:
    reasons = []
    if metrics["left_out"]:
        reasons.append(f"none of the new ratings can be learned from: {'; '.join(metrics['left_out'])}")
    if practice := metrics.get("practice"):
        causes = "; ".join(practice["left_out"]) or "none had an advantage"
        reasons.append(f"none of {practice['episodes']} episodes can be learned from: {causes}")
    return "; and ".join(reasons) or "there are no new ratings"
