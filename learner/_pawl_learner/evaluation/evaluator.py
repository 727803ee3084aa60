"""Takes a candidate through the offline gate. The cheap checks come first, and a failure ends it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import sub
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from _pawl_control.release import (
    Behaviour,
    check_ability,
    check_behaviour,
    check_calls,
    check_must_pass,
    check_ratings,
    check_tasks,
    check_thinking,
    offline_verdict,
    run_weights,
)
from _pawl_core import BASE, ApiError, Json, Step, Version
from _pawl_core.chat import fit_thinking
from _pawl_core.config import FROZEN_PREFIX, Config
from _pawl_learner.evaluation.behaviour import Prompt, behaviour_of, lengths_of_corrections, prompts_from
from _pawl_learner.evaluation.likelihoods import RatingLikelihood, gain, rating_likelihoods, right_answers
from _pawl_learner.evaluation.thinking import thinking_prompts
from _pawl_learner.model.policy import Policy
from _pawl_learner.samples.builder import RatedTurn, TurnReader
from _pawl_learner.samples.credit import allow_switches
from _pawl_learner.samples.generate import generate_all
from _pawl_learner.samples.select import read_all
from _pawl_learner.samples.thinking import thought_budget, thought_of
from _pawl_learner.training import checkpoints
from _pawl_learner.types import Example
from _pawl_store import Check, GateReport, Store, gate_report
from pawl_environments import Task
from pawl_environments._rollouts import UNVERIFIED, RolloutRequest, RolloutRunner, attempt_all, open_rollout_runner
from pawl_environments._tasks import NoCasesError, TaskSet, load_frozen_set, load_task_set, load_written_set

Item = TypeVar("Item")
Score = TypeVar("Score")

_CONCURRENCY = 32
# Whether a version still thinks is seen on at least this many prompts.
_THINKING_PROMPTS = 4
# The checks that rest on held-out ratings.
_BY_USERS = ("ratings", "calls")


class OfflineEvaluator:
    """Caches scores between runs, since one run's candidate is the next one's live version. They hold no text."""

    def __init__(self, config: Config, store: Store) -> None:
        self._config = config
        self._store = store
        self._caches: dict[str, ScoreCache] = {}

    def evaluate(
        self,
        policy: Policy,
        candidate: Version,
        against: str,
        reader: TurnReader,
        held_out: list[str],
        ranked: Sequence[Step] = (),
    ) -> GateReport:
        """Compares the candidate with `against`. This overwrites the policy's weights.

        `held_out` is newest first. `ranked` has some steps of the tasks that it practised without a verifier.
        """
        live = self._store.registry.version(candidate.agent, against)
        adapters = [BASE, candidate.adapter, live.adapter if live else BASE]
        self._caches = {adapter: self._caches.get(adapter, ScoreCache()).carried_over() for adapter in adapters}
        rated = list(read_all(reader, held_out, {}))
        weights = run_weights([rating for each in rated for rating in each.ratings], reader.trust, self._config.raters)
        evaluation = _Evaluation(
            self._config, self._store, policy, self._caches, candidate, live, rated, weights, reader, ranked, {}
        )
        done: list[Check] = []
        try:
            for stage in evaluation.stages():
                done += stage
                if offline_verdict(done)[0] == "rejected":
                    break
            verdict, reason = offline_verdict(done)
        except ApiError as error:
            verdict, reason = "unexamined", f"the offline gate could not test it, and the next run tries again: {error}"
        # A gain on some tasks says nothing of what a reward has done to the other replies. Only users can tell that.
        telling = [each for each in done if each.name in _BY_USERS] if self._has_new_ranks(candidate, against) else done
        favoured = verdict == "passed" and any(check.result == "better" for check in telling)
        revision = reader.revision_updater.revision
        return GateReport(verdict, reason, favoured, against, revision, done, evaluation.best_pass_rates)

    def _has_new_ranks(self, version: Version | None, live: str) -> bool:
        """Whether it practised without a verifier, or an ancestor did that is newer than the live version."""
        while version and version.name != live:
            if version.evidence.get("rewards", {}).get("ranked"):
                return True
            version = self._store.registry.version(version.agent, version.parent)
        return False


class ScoreCache:
    """One version's scores. Those that an evaluation does not use are dropped at the next."""

    def __init__(self, earlier: dict[Hashable, Any] | None = None) -> None:
        self._earlier = earlier or {}
        self._used: dict[Hashable, Any] = {}

    def carried_over(self) -> "ScoreCache":
        return ScoreCache(self._used or self._earlier)

    def get(self, items: dict[Hashable, Item], measure: Callable[[list[Item]], Sequence[Score]]) -> list[Score]:
        self._used |= {key: self._earlier[key] for key in items.keys() & self._earlier.keys()}
        if missing := [key for key in items if key not in self._used]:
            self._used |= zip(missing, measure([items[key] for key in missing]), strict=True)
        return [self._used[key] for key in items]


class _Reply(NamedTuple):
    behaviour: Behaviour
    thought_tokens: int


@dataclass(frozen=True)
class _Evaluation:
    """One comparison of a candidate with the live version. A version of None is the base model."""

    config: Config
    store: Store
    policy: Policy
    caches: dict[str, ScoreCache]
    candidate: Version
    live: Version | None
    rated: list[RatedTurn]
    weights: dict[str, float]
    reader: TurnReader
    ranked: Sequence[Step]
    best_pass_rates: dict[str, float]

    def stages(self) -> Iterator[list[Check]]:
        yield [self._ratings(), self._ability()]
        settings = self.config.agents[self.candidate.agent]
        with (
            open_rollout_runner(
                self.config, self.store, self.candidate.agent, _CONCURRENCY, self.policy.vocabulary.format
            ) as runner,
            runner.guest_pool.holding(self.candidate, self.live),
        ):
            prompts = self._prompts()
            ours, theirs = (self._replies(runner, side, prompts) for side in (self.candidate, self.live))
            conduct = check_behaviour(
                [each.behaviour for each in ours],
                [each.behaviour for each in theirs],
                corrected=lengths_of_corrections([each.examples[0] for each in self._reliable], self.policy.vocabulary),
            )
            yield conduct + self._thinking(runner, prompts, ours, theirs) + self._calls(prompts, ours, theirs)
            yield self._shortcuts(runner)
            for name in settings.must_pass:
                yield [self._must_pass(runner, name)]
            for name in settings.practice.environments if settings.practice and self.config.gate.tasks else ():
                yield [self._tasks(runner, self._task_set(name))]
            if settings.practice and settings.practice.own_work and self.config.gate.tasks:
                yield list(self._written(runner))

    @property
    def _settings(self) -> Json:
        """The template arguments of a request that gives none."""
        return fit_thinking({}, self.policy.vocabulary.format, self.config.agents[self.candidate.agent].thinking)

    @property
    def _reliable(self) -> list[RatedTurn]:
        """The held-out turns whose rater is more likely honest than not."""
        return [each for each in self.rated if each.trust > 0.5]

    def _ratings(self) -> Check:
        turns = allow_switches([each.examples[0] for each in self.rated])
        usual = fmean([each.approval for each in self.rated] or [0])
        pairs = zip(*(self._likelihoods(side, turns) for side in (self.candidate, self.live)), turns, strict=True)
        gains = [gain(ours, theirs, turn.approval, usual) for ours, theirs, turn in pairs]
        weights = [self.weights[each.id] for each in self.rated]
        return self._unless_one_users(
            check_ratings(gains, weights), [a * b for a, b in zip(gains, weights, strict=True)]
        )

    def _unless_one_users(self, check: Check, gains: list[float]) -> Check:
        if check.result == "better" and self._rests_on_one_user(gains):
            return replace(check, result="ok", text=f"{check.text}, but only by one user's ratings")
        return check

    def _rests_on_one_user(self, gains: list[float]) -> bool:
        """Whether the gain vanishes without one user's ratings. One user must not choose the version for others."""
        by_user: defaultdict[Hashable, float] = defaultdict(float)
        for rated, own in zip(self.rated, gains, strict=True):
            # One name under two keys may be one person.
            raters = {each.user for each in rated.ratings}
            if len(raters) == 1 and self.reader.provenance.is_one_of_many(rated.ratings[0]):
                by_user[raters.pop()] += own
        return any(own >= sum(gains) - 1e-9 for own in by_user.values())

    def _likelihoods(self, version: Version | None, turns: list[Example]) -> list[RatingLikelihood]:
        items: dict[Hashable, Example] = {
            (turn.interactions, *((c.opening, hash(tuple(c.sequence))) for c in turn.completions)): turn
            for turn in turns
        }
        return self._cache(version).get(items, lambda some: rating_likelihoods(self._policy_with(version), some))

    def _ability(self) -> Check:
        def probabilities(version: Version | None) -> list[float]:
            items: dict[Hashable, None] = {("ability", str(self._settings)): None}
            return self._cache(version).get(
                items, lambda _: [right_answers(self._policy_with(version), self._settings)]
            )[0]

        limit = self.config.gate.max_ability_drop
        return check_ability(probabilities(self.candidate), probabilities(None), probabilities(self.live), limit)

    def _prompts(self) -> list[Prompt]:
        reliable = self._reliable
        records = ((self.store.interactions.get(each.id), each.approval) for each in reliable)
        prompts = prompts_from(
            [(self.reader.revision_updater.interaction(record), approval) for record, approval in records if record]
        )
        liked = {each.id: each.examples[0].thinking_step for each in reliable if each.examples[0].approval > 0.5}

        def as_served_now(prompt: Prompt) -> Prompt:
            wanted = liked.get(prompt.key[0])
            is_asked = wanted and wanted.tool_calls and wanted.messages == prompt.logged.own_messages
            return replace(
                prompt, logged=self.reader.steps.as_served(prompt.logged), wanted=wanted if is_asked else None
            )

        return list(map(as_served_now, prompts))

    def _replies(self, runner: RolloutRunner, version: Version | None, prompts: list[Prompt]) -> list[_Reply]:
        vocabulary = self.policy.vocabulary

        def measure(some: list[Prompt]) -> list[_Reply]:
            steps = generate_all(self.config, runner, version, [each.request(vocabulary) for each in some])
            return [
                _Reply(behaviour_of(each, step, vocabulary), thought_of(step, vocabulary).length)
                for each, step in zip(some, steps, strict=True)
            ]

        def key(prompt: Prompt) -> Hashable:
            wanted = hash(str(prompt.wanted and prompt.wanted.tool_calls))
            return prompt.key, prompt.needs_a_call, wanted, self.reader.revision_updater.revision

        return self._cache(version).get({key(each): each for each in prompts}, measure)

    def _thinking(
        self, runner: RolloutRunner, prompts: list[Prompt], ours: list[_Reply], theirs: list[_Reply]
    ) -> list[Check]:
        """Where few prompts are held out, others show at least whether a version still begins a thought."""
        vocabulary = self.policy.vocabulary
        if not vocabulary.format.can_think:
            return []
        pairs = [
            (own.thought_tokens, other.thought_tokens)
            for prompt, own, other in zip(prompts, ours, theirs, strict=True)
            if thought_budget(prompt.logged, vocabulary)
        ]
        count = max(_THINKING_PROMPTS - len(pairs), 0)
        others = thinking_prompts(self.store, self.candidate.agent, self.reader, vocabulary, self._settings, count)

        def openings(version: Version | None) -> list[int]:
            return [thought_of(step, vocabulary).length for step in generate_all(self.config, runner, version, others)]

        pairs += zip(openings(self.candidate), openings(self.live), strict=True)
        return [check_thinking(pairs)] if pairs else []

    def _calls(self, prompts: list[Prompt], ours: list[_Reply], theirs: list[_Reply]) -> list[Check]:
        pairs = {
            prompt.key[0]: (bool(own.behaviour.agrees), bool(other.behaviour.agrees))
            for prompt, own, other in zip(prompts, ours, theirs, strict=True)
            if prompt.wanted and not (own.behaviour.ends_in_thought and other.behaviour.ends_in_thought)
        }
        gains = [float(sub(*pairs.get(each.id, (0, 0)))) for each in self.rated]
        return [self._unless_one_users(check_calls(list(pairs.values())), gains)] if pairs else []

    def _shortcuts(self, runner: RolloutRunner) -> list[Check]:
        """Looks for the cheap ways to a higher rank, where the candidate would have learned them."""
        if not self.candidate.evidence.get("rewards", {}).get("ranked"):
            return []
        if not self.ranked:
            return [Check("shortcuts", "unmet", "the tasks that it practised without a verifier were not kept")]
        may_answer = any(each.approval > 0.5 and not each.examples[0].completions[0].calls for each in self.rated)
        prompts = []
        for number, step in enumerate(self.ranked):
            needs_a_call = bool(step.tool_calls) and step.messages[-1]["role"] == "user" and not may_answer
            prompts.append(Prompt((self.candidate.adapter, number), step, needs_a_call))
        ours, theirs = (self._replies(runner, side, prompts) for side in (self.candidate, self.live))
        checks = check_behaviour([each.behaviour for each in ours], [each.behaviour for each in theirs], "practised")
        return [replace(check, name=f"{check.name} in practice") for check in checks]

    def _must_pass(self, runner: RolloutRunner, name: str) -> Check:
        try:
            task_set = self._task_set(name)
        except NoCasesError as error:
            return Check(name, "unmet", str(error))
        tasks = [*task_set.train.values(), *task_set.test.values()]
        return check_must_pass(name, self._roll_out(runner, task_set, tasks))

    def _tasks(self, runner: RolloutRunner, task_set: TaskSet) -> Check:
        tasks = [task_set.test[task] for task in sorted(task_set.test)[: self.config.gate.tasks]]
        pairs = [(a, b) for a, b in self._roll_out(runner, task_set, tasks) if a is not None and b is not None]
        earlier = gate_report(self.live) or GateReport()
        best = earlier.best_pass_rates.get(task_set.name, 0) if earlier.revision == self.candidate.revision else 0
        self.best_pass_rates[task_set.name] = max([best, *map(fmean, zip(*pairs, strict=True))])
        return check_tasks(task_set.name, pairs, best)

    def _written(self, runner: RolloutRunner) -> Iterator[Check]:
        """Asking back is checked apart, or a version that always asked could win there what it lost in calls."""
        written = load_written_set(self.config, self.store, self.candidate.agent)
        incomplete = {name: task for name, task in written.test.items() if task.data[0].incomplete}
        if complete := {name: task for name, task in written.test.items() if name not in incomplete}:
            yield self._tasks(runner, replace(written, test=complete))
        if incomplete:
            check = self._tasks(runner, replace(written, name="(written, incomplete)", test=incomplete))
            # It may also ask where it should not, on requests unlike the writer's. Only users can tell that.
            yield replace(check, result="ok") if check.result == "better" else check

    def _roll_out(
        self, runner: RolloutRunner, task_set: TaskSet, tasks: list[Task]
    ) -> list[tuple[bool | None, bool | None]]:
        def passes(version: Version | None) -> list[bool | None]:
            results = attempt_all(runner, [RolloutRequest(task_set, task, version, temperature=0) for task in tasks], 1)
            if tasks and results.missing.total() - results.missing[UNVERIFIED] == len(tasks):
                raise ApiError(503, f"no task of {task_set.name} could be scored: {next(iter(results.missing))}")
            return [None if rollout.missing else rollout.passed for (rollout,) in results.by_task]

        return list(zip(passes(self.candidate), passes(self.live), strict=True))

    def _task_set(self, name: str) -> TaskSet:
        if name.startswith(FROZEN_PREFIX):
            own_name = name.removeprefix(FROZEN_PREFIX)
            return load_frozen_set(self.config, self.store, self.candidate.agent, own_name).task_set
        return load_task_set(self.config, name, self.store.registry.tools(self.candidate.agent))

    def _cache(self, version: Version | None) -> ScoreCache:
        return self.caches[version.adapter if version else BASE]

    def _policy_with(self, version: Version | None) -> Policy:
        if version:
            checkpoints.load_weights(self.policy, self.config.adapter_path(version.adapter))
        else:
            self.policy.reset()
        return self.policy
