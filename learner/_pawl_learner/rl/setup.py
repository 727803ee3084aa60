"""Sets up what a run's practice needs, and takes it down again."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from random import Random

from _pawl_core import Json
from _pawl_core.config import Config, PracticeConfig
from _pawl_core.privacy import PrivacyFilter
from _pawl_learner.model.policy import Policy
from _pawl_learner.rl.loop import RlLoop
from _pawl_learner.rl.rollouts import REQUESTS, Rollouts
from _pawl_learner.rl.snapshots import Snapshots
from _pawl_learner.rl.state import RlState
from _pawl_store import Store
from pawl_environments._rollouts import open_rollout_runner
from pawl_environments._tasks import Cases, TaskSet, case_from, make_task_set, practice_copies, practised_task_sets

_REQUEST_TOKENS = 1024


def task_sets_of(config: Config, store: Store, agent: str, liked: Sequence[str] = ()) -> list[TaskSet]:
    """Read anew for each run, so an edited file needs no restart. `liked` are interactions that the run has drawn."""
    if (settings := config.agents[agent].practice) is None:
        return []
    task_sets = practised_task_sets(config, agent, store.registry.tools(agent))
    records = map(store.interactions.get, liked if settings.requests else ())
    revision_updater = store.registry.revision_updater(store.registry.state(agent))
    if cases := [case for each in records if each and (case := case_from(revision_updater.interaction(each)))]:
        requests = Cases(cases)
        requests.system, requests.max_steps, requests.max_tokens = "", config.agents[agent].max_steps, _REQUEST_TOKENS
        task_sets.append(make_task_set(REQUESTS, requests, practice_copies(config, agent)))
    return task_sets


@contextmanager
def open_rl_loop(
    config: Config, store: Store, agent: str, task_sets: Sequence[TaskSet], policy: Policy, saved: Json, max_tokens: int
) -> Iterator[RlLoop]:
    settings = config.agents[agent].practice
    assert settings
    memory, rng = RlState.restored(saved), Random(f"{settings.seed} {agent} {store.runs.count(agent)}")
    with (
        open_rollout_runner(config, store, agent, settings.concurrency) as runner,
        closing(Snapshots(config, agent, runner, policy)) as snapshots,
    ):
        try:
            rollouts, privacy = Rollouts(settings, task_sets, runner, memory, rng), PrivacyFilter.of(config.privacy)
            yield RlLoop(settings, policy, rollouts, snapshots, memory, max_tokens, rng, privacy)
        finally:
            runner.stop()  # Or an episode still under way would load its adapter again.


def recipe_name(settings: PracticeConfig) -> str:
    return "+".join(
        [settings.recipe, *dict.fromkeys(settings.methods), *["model-labelled"] * bool(settings.judges_share)]
    )
