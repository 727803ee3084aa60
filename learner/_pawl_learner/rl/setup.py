"""Sets up what a run's practice needs, and takes it down again."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from random import Random

from _pawl_learner.model.policy import Policy
from _pawl_learner.rl.loop import RlLoop
from _pawl_learner.rl.rollouts import REQUESTS, Rollouts
from _pawl_learner.rl.snapshots import Snapshots
from _pawl_learner.rl.state import RlState
from pawl_core._config import Config
from pawl_core._config.agents import PracticeConfig
from pawl_core._private import PrivacyFilter
from pawl_core._records import Json
from pawl_core._store import Store
from pawl_environments._arena import open_arena
from pawl_environments._cases import Cases
from pawl_environments._catalogue import practice_copies, practised_courses
from pawl_environments._course import Course, make_course
from pawl_environments._requests import case_from

_REQUEST_TOKENS = 1024


def courses_of(config: Config, store: Store, agent: str, liked: Sequence[str] = ()) -> list[Course]:
    """Read anew for each run, so an edited file needs no restart. `liked` are interactions that the run has drawn."""
    if (settings := config.agents[agent].practice) is None:
        return []
    courses = practised_courses(config, agent, store.registry.tools(agent))
    records = map(store.interactions.get, liked if settings.requests else ())
    restater = store.registry.restater(store.registry.line(agent))
    if cases := [case for each in records if each and (case := case_from(restater.interaction(each)))]:
        requests = Cases(cases)
        requests.system, requests.max_steps, requests.max_tokens = "", config.agents[agent].max_steps, _REQUEST_TOKENS
        courses.append(make_course(REQUESTS, requests, practice_copies(config, agent)))
    return courses


@contextmanager
def open_rl_loop(
    config: Config, store: Store, agent: str, courses: Sequence[Course], policy: Policy, saved: Json, max_tokens: int
) -> Iterator[RlLoop]:
    settings = config.agents[agent].practice
    assert settings
    memory, rng = RlState.restored(saved), Random(f"{settings.seed} {agent} {store.runs.count(agent)}")
    with (
        open_arena(config, store, agent, settings.concurrency) as arena,
        closing(Snapshots(config, agent, arena, policy)) as snapshots,
    ):
        try:
            rollouts, privacy = Rollouts(settings, courses, arena, memory, rng), PrivacyFilter.of(config.privacy)
            yield RlLoop(settings, policy, rollouts, snapshots, memory, max_tokens, rng, privacy)
        finally:
            arena.stop()  # Or an episode still under way would load its adapter again.


def recipe_name(settings: PracticeConfig) -> str:
    return "+".join(
        [settings.recipe, *dict.fromkeys(settings.methods), *["model-labelled"] * bool(settings.judges_share)]
    )
