"""One run of the learner, from new feedback to a published version. Read `Learner.run` first."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, islice
from random import Random

from torch import Tensor

from _pawl_control import ErasureManager
from _pawl_control.release import adapter_name
from _pawl_core import Json, PawlError, Probe, Run, Version, VersionState
from _pawl_core.config import Config
from _pawl_learner.evaluation.mastery import mastered
from _pawl_learner.model.microbatches import TooLargeError
from _pawl_learner.model.packing import packed_size
from _pawl_learner.model.policy import Policy
from _pawl_learner.model.probe import make_probe
from _pawl_learner.own_work.plan import OwnWork
from _pawl_learner.publish import ErasedError, Publisher, unevaluated_head
from _pawl_learner.rewards.ranking import Rewards
from _pawl_learner.rl.early_stopping import EARLY_STOPPING, EarlyStopping
from _pawl_learner.rl.setup import open_rl_loop, recipe_name, task_sets_of
from _pawl_learner.samples.builder import TurnReader
from _pawl_learner.samples.rationalise import find_thoughts
from _pawl_learner.samples.reconsider import circumstances_of, reconsider
from _pawl_learner.samples.select import Selection, select
from _pawl_learner.samples.unrated import UnratedReplies, unrated_metrics
from _pawl_learner.signals.collect import SignalCollector
from _pawl_learner.signals.rater_agreement import weigh_raters
from _pawl_learner.training import checkpoints
from _pawl_learner.training.distributed import DataParallel
from _pawl_learner.training.rehearsal import Rehearsal
from _pawl_learner.training.trainer import Trainer, Update, refusal
from _pawl_learner.types import Sample
from _pawl_store import AgentState, Lease, Store
from pawl_environments._tasks import TaskSet

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Inputs:
    """What a run has gathered to learn from."""

    selection: Selection
    own_work: OwnWork
    rewards: Rewards
    reader: TurnReader
    signal_problems: list[str]


class Learner:
    def __init__(
        self,
        config: Config,
        store: Store,
        workers: DataParallel,
        erasure_manager: ErasureManager,
        report: Callable[..., None],
    ) -> None:
        """`report` is told what the learner is doing and, where that is known, its progress from 0 to 1."""
        self._report = report
        self._config = config
        self._store = store
        self._workers = workers
        self._erasure_manager = erasure_manager
        self._publisher = Publisher(config, store, erasure_manager)
        self._collector = SignalCollector(config, store)
        self._rehearsal = Rehearsal(config, store)

    def run(self, lease: Lease) -> None:
        """Runs `_select_and_learn`, and starts again if some of its data is erased meanwhile."""
        agent = lease.run.agent
        if cause := self._workers.policy.vocabulary.format.unreadable:
            # No rating is read, so all stay new for a later model.
            reason = f"{self._config.engine.model} is served and not trained, since {cause}"
            if self._erasure_manager.is_due(agent):
                raise PawlError(reason)  # Retraining that is merely skipped would be asked for again at once.
            return self._store.runs.finish(lease, "skipped", reason=reason)
        while True:
            if lease.run.trigger == "request" or self._erasure_manager.is_due(agent):
                self._erasure_manager.begin_rebuild(agent)
            try:
                return self._select_and_learn(lease)
            except ErasedError as error:
                log.info("%s: %s, so the run starts again", agent, error)

    def _select_and_learn(self, lease: Lease) -> None:
        config, store, started = self._config, self._store, self._store.now()
        state = store.registry.state(lease.run.agent)

        # 1. Find feedback that nobody posted as a thumb, and decide how far to trust each rater.
        self._report("reading the new feedback")
        problems = self._collector.gather(self._workers.policy, state)
        weigh_raters(store, state.name, config.raters)

        # 2. Turn ratings and a teacher's replies into examples. The hash comes first, so a change meanwhile is noticed.
        circumstances = circumstances_of(config, store, state)
        reader = TurnReader(config, store, state, self._workers.policy)
        reconsider(store, state.name, reader, circumstances)
        unrated = UnratedReplies(config, store, state, circumstances)
        problems += find_thoughts(
            config, store, state, self._workers.policy, reader, circumstances, unrated.wanting_thoughts(), self._report
        )
        selection = unrated.added_to(select(config, store, state, reader, circumstances), reader)
        own_work = OwnWork(config, store, state)
        rewards = Rewards(config, store, state, reader, selection, own_work.used)
        own_work.prepare(lease.run, selection, self._workers.policy.vocabulary.format, rewards.why_none, self._report)

        # 3. Train and publish. If an example does not fit in memory, select again without it.
        while True:
            try:
                selection = replace(selection, practised=own_work.used)
                check = partial(self._check_erasures, state, selection, started)
                return self._learn(lease, state, _Inputs(selection, own_work, rewards, reader, problems), check)
            except TooLargeError as error:
                # It may have been the text that calibrates the rate. The next try must still be a smaller one.
                sizes = [packed_size([sample]) for sample in selection.examples + selection.monitored]
                practises = config.agents[state.name].practice is not None
                reader.steps.leave_out(
                    error.tokens if practises else min(error.tokens, max(sizes, default=error.tokens))
                )
                had_ratings = bool(selection.examples)
                selection = unrated.added_to(select(config, store, state, reader, circumstances), reader)
                if had_ratings and not selection.examples:
                    # The fault may well be the machine's, so the ratings stay new.
                    advice = "free some, or raise learner.memory_share"
                    raise PawlError(f"out of memory on one sample of {error.tokens} tokens; {advice}") from None

    def _check_erasures(self, state: AgentState, selection: Selection, started: float) -> None:
        parent = self._store.registry.version(state.name, state.head)
        used = selection.trained_on.union(*(sample.interactions for sample in selection.monitored))
        if (parent and parent.doomed) or self._store.erasure.touched(used, started):
            raise ErasedError("some of its data has been erased")

    def _learn(self, lease: Lease, state: AgentState, inputs: _Inputs, check_erasures: Callable[[], None]) -> None:
        publisher, policy = self._publisher, self._workers.policy
        selection, own_work, rewards, reader = inputs.selection, inputs.own_work, inputs.rewards, inputs.reader
        # Before the environments are read, so that an edit meanwhile is noticed.
        stopping = EarlyStopping.load(self._config, self._store, state)
        metrics = self._input_metrics(state, inputs)

        # Each example gets its objective in `selection.samples()`, and the trainer takes the gradient steps.
        update, task_sets = None, task_sets_of(self._config, self._store, state.name, selection.liked)
        if stopping.trend.why_stop and lease.run.trigger == "schedule" and not selection.examples:
            task_sets, metrics[EARLY_STOPPING] = [], stopping.record()
        task_sets = rewards.playable(task_sets) + own_work.task_sets
        if task_sets or selection.examples:
            self._report(activity := "practising" if task_sets else "training", 0.0)
            trainer = self._resume(state, check_erasures, partial(self._report, activity))
            if selection.since_rule_change:
                trainer.follow_rule_change(selection.since_rule_change, is_new=selection.quality.rule_is_new)
            if task_sets:
                update = self._practise(lease.run, trainer, inputs, task_sets, stopping, metrics)
            else:
                update = trainer.train(selection.samples(), selection.monitored_steps, thumbs=selection.thumbs_share)
        elif not (selection.seen or selection.unrated) and (
            head := unevaluated_head(self._config, self._store, state.name)
        ):
            self._report(f"testing {head.name}")
            return publisher.republish(lease, publisher.evaluate(policy, head, reader, set()))
        own_work.finish()
        metrics |= rewards.metrics()
        if update is None:
            return publisher.skip(lease, selection, _why_nothing_was_learned(metrics), metrics)

        # Save the adapter, take it through the offline gate, and store it as a version.
        probe = make_probe(policy)
        metrics |= asdict(update)
        if reason := refusal(update, probe, self._config.learner.max_kl):
            return publisher.skip(lease, selection, reason, metrics)
        version = self._new_version(lease.run, state, metrics, probe)
        self._report(f"testing {version.name}")
        checkpoints.save(policy, trainer, self._config.adapter_path(version.adapter))
        try:
            lessons_to_retire = mastered(self._config, self._store, state, policy, version, reader)
            version = publisher.evaluate(policy, version, reader, selection.held_out, rewards.steps_for_the_gate())
            return publisher.publish(lease, version, selection, lessons_to_retire, check_erasures)
        finally:
            publisher.discard(version)

    def _input_metrics(self, state: AgentState, inputs: _Inputs) -> Json:
        selection = inputs.selection
        return {
            "new": len(selection.learnable),
            "replayed": selection.replayed,
            "since_rule_change": selection.since_rule_change,
            "imported": len(selection.trained_on & inputs.reader.steps.imported),
            "amended": sum(example.corrected for example in selection.examples),
            "model_labelled": selection.model_labelled,
            "signal_problems": inputs.signal_problems,
            "left_out": dict(Counter(selection.reasons.values())),
            "backlog": self._store.training_queue.backlog(state.name) - len(selection.seen) + selection.unrated_backlog,
            "rebuilt": state.rebuilding is not None,
            **unrated_metrics(selection),
            **inputs.own_work.metrics,
        }

    def _practise(
        self,
        run: Run,
        trainer: Trainer,
        inputs: _Inputs,
        task_sets: list[TaskSet],
        stopping: EarlyStopping,
        metrics: Json,
    ) -> Update | None:
        """Trains on episodes and ratings together. Ratings are learned even if no episode can be played."""
        update, policy = None, self._workers.policy
        selection, max_tokens, score = inputs.selection, inputs.reader.steps.max_tokens, inputs.rewards.score
        with open_rl_loop(
            self._config, self._store, run.agent, task_sets, policy, trainer.practice, max_tokens, score
        ) as rl_loop:
            rl_loop.trend = stopping.trend.resumed()
            batches = rl_loop.batches(stops_early=run.trigger == "schedule")
            if (first := list(islice(batches, 1))) or selection.examples:
                monitored = selection.monitored_steps + rl_loop.monitored
                samples, practice = selection.samples(), chain(first, batches)
                update = trainer.train(samples, monitored, practice, thumbs=selection.thumbs_share)
        trainer.practice, metrics["practice"] = rl_loop.state.saved(), rl_loop.stats.metrics()
        inputs.own_work.note_results(rl_loop.stats.task_passes)
        # A run that played only the agent's own work leaves the environments stopped.
        metrics.setdefault(EARLY_STOPPING, replace(stopping, trend=rl_loop.trend).record())
        if update is None and not rl_loop.stats.passes:
            raise PawlError(f"no episode could be scored: {'; '.join(rl_loop.stats.missing)}")
        return update

    def _resume(
        self, state: AgentState, check_erasures: Callable[[], None], on_step: Callable[[float], None]
    ) -> Trainer:
        """A trainer with the weights and optimiser state of the agent's head: the version that learning builds on."""
        settings, policy = self._config.learner, self._workers.policy

        def gradient(policy: Policy, samples: Sequence[Sample]) -> tuple[float, Tensor]:
            check_erasures()
            return self._workers.summed_gradient(policy, samples)

        trainer = Trainer(
            policy,
            max_kl=settings.max_kl,
            batch_size=settings.batch_size,
            gradient=gradient,
            on_step=on_step,
            rehearse=self._rehearsal.sampler(state.name, policy, Random(state.versions_made)),
        )
        if head := self._store.registry.version(state.name, state.head):
            check_erasures()
            checkpoints.load(policy, trainer, self._config.adapter_path(head.adapter))
            # A version that followed it was given up. The cause may be in weights that the average has yet to take in.
            if any(each.parent == head.name for each in self._store.registry.versions(state.name)):
                trainer.restart_from_average()
        else:
            policy.reset()
        return trainer

    def _new_version(self, run: Run, state: AgentState, evidence: Json, probe: Probe) -> Version:
        name = self._store.registry.reserve_name(run.agent)
        practice, recipes = self._config.agents[run.agent].practice, ["thumbs"] if evidence["new"] else []
        if evidence.get("unrated", {}).get("new"):
            recipes.append("imitation")
        if practice and evidence.get("practice", {}).get("batches"):
            recipes.append(recipe_name(practice, ranked=bool(evidence.get("rewards", {}).get("ranked"))))
        return Version(
            agent=run.agent,
            name=name,
            parent=state.head,
            state=VersionState.CANDIDATE,
            adapter=adapter_name(run, name),
            base_model=self._config.engine.model,
            revision=state.revision or "",
            recipe="+".join(recipes),
            evidence=evidence,
            probe=probe,
            run=run.id,
            created=time.time(),
        )


def _why_nothing_was_learned(metrics: Json) -> str:
    reasons = []
    if metrics["left_out"]:
        reasons.append(f"none of the new ratings can be learned from: {'; '.join(metrics['left_out'])}")
    if unrated := metrics.get("unrated"):
        reasons.append(f"none of the teacher's unrated replies can be learned from: {'; '.join(unrated['left_out'])}")
    if (own_work := metrics.get("own_work")) and not own_work["tasks"]:
        causes = "; ".join([*own_work["problems"], *own_work.get("left_out", ())]) or "there is no new request"
        reasons.append(f"none of its own work can be practised: {causes}")
    if why_none := metrics.get("rewards", {}).get("why_none"):
        reasons.append(f"no task without a verifier can be practised: {why_none}")
    if practice := metrics.get("practice"):
        causes = "; ".join(practice["left_out"]) or "none had an advantage"
        reasons.append(f"none of {practice['episodes']} episodes can be learned from: {causes}")
    return "; and ".join([*(reasons or ["there are no new ratings"]), *metrics["signal_problems"]])
