"""One run: select, train, check and publish."""

import secrets
import time
from collections import Counter
from dataclasses import asdict
from functools import cached_property
from random import Random

from pawl_core._config import Config
from pawl_core._models import load_model
from pawl_core._records import BASE, Json, Probe, Run, Version, VersionState
from pawl_core._store import Store
from pawl_core._store.registry import Line
from pawl_learner import _checkpoints as checkpoints
from pawl_learner import _recipe as recipe
from pawl_learner._checks import refusal
from pawl_learner._policy import Policy
from pawl_learner._probe import make_probe
from pawl_learner._selection import Selection, select
from pawl_learner._trainer import Trainer
from pawl_learner._turns import TurnReader


class Learner:
    def __init__(self, config: Config, store: Store) -> None:
        self._config = config
        self._store = store

    @cached_property
    def _policy(self) -> Policy:
        model, tokenizer = load_model(self._config.engine.source, self._config.learner.device)
        return Policy(model, tokenizer, self._config.learner.rank, self._config.learner.depth)

    def run(self, run: Run) -> None:
        settings, line = self._config.learner, self._store.registry.line(run.agent)
        revision = line.revision or ""
        policy = self._policy
        reader = TurnReader(
            self._store, policy.vocabulary, self._config.engine.model, revision, settings.max_sample_tokens
        )
        # The same ratings, in the same order, make the same version.
        rng = Random(f"{run.agent} {line.versions_made}")
        selection = select(self._store.ratings, reader, run.agent, revision, settings, rng)
        metrics: Json = {
            "new": len(selection.learnable),
            "replayed": selection.replayed,
            "left_out": dict(Counter(selection.reasons.values())),
            "backlog": self._store.ratings.backlog(run.agent) - len(selection.seen),
        }
        if not selection.samples:
            reasons = "; ".join(metrics["left_out"])
            self._skip(run, selection, f"none of the new ratings can be learned from: {reasons}", metrics)
            return

        trainer, parent = self._resume(line)
        update = trainer.train(selection.samples, selection.watched)
        probe = make_probe(policy)
        metrics |= asdict(update)
        if reason := refusal(update, probe, settings.max_kl):
            self._skip(run, selection, reason, metrics)
            return

        version = self._new_version(run, parent, revision, metrics, probe)
        checkpoints.save(policy, trainer, self._config.adapter_path(version.adapter))
        trained_on = {interaction for sample in selection.samples for interaction in sample.interactions}
        with self._store.transaction():
            version = self._store.registry.publish(version, trained_on, expected_head=line.head)
            self._store.ratings.settle(run.id, selection.seen, selection.reasons, selection.learnable)
            self._store.runs.finish(run.id, "done", version=version.name, reason=version.reason, metrics=metrics)

    def _resume(self, line: Line) -> tuple[Trainer, str]:
        """A trainer at the agent's head, and that version's name."""
        settings = self._config.learner
        trainer = Trainer(
            self._policy, max_kl=settings.max_kl, batch_size=settings.batch_size, rating_noise=settings.rating_noise
        )
        head = self._store.registry.version(line.name, line.head)
        if head is None or head.base_model != self._config.engine.model:
            self._policy.reset()
            return trainer, BASE
        checkpoints.load(self._policy, trainer, self._config.adapter_path(head.adapter))
        return trainer, head.name

    def _new_version(self, run: Run, parent: str, revision: str, evidence: Json, probe: Probe) -> Version:
        name = self._store.registry.reserve_name(run.agent)
        manual = self._config.learner.promote == "manual"
        return Version(
            agent=run.agent,
            name=name,
            parent=parent,
            state=VersionState.CANDIDATE if manual else VersionState.STAGED,
            reason='waiting for the operator, since learner.promote is "manual"' if manual else None,
            adapter=f"{run.agent}-{name}-{secrets.token_hex(4)}",
            base_model=self._config.engine.model,
            revision=revision,
            recipe=recipe.NAME,
            evidence=evidence,
            probe=probe,
            run=run.id,
            created=time.time(),
        )

    def _skip(self, run: Run, selection: Selection, reason: str, metrics: Json) -> None:
        """Ratings that were sound stay open to replay, but start no further run by themselves."""
        reasons = dict.fromkeys(selection.learnable, reason) | selection.reasons
        with self._store.transaction():
            self._store.ratings.settle(run.id, selection.seen, reasons, selection.learnable)
            self._store.runs.finish(run.id, "skipped", reason=reason, metrics=metrics)
