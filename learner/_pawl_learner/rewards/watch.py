"""Stops practice on the rewards once what it made is found to be worse.

Practice pushes its reward up, whether or not that is what users want. So only evidence that owes nothing to the reward
is read here: the gate's checks, rollbacks and users' ratings.
"""

from collections.abc import Sequence

from _pawl_control.release import arm_of, difference
from _pawl_core import BASE, Json, Run, VersionState, json_digest
from _pawl_core.config import Config
from _pawl_store import AgentState, Rating, Store

# The key of what the rewards did, in a run's metrics and its version's evidence.
KEY = "rewards"
# After this many new ratings, the reward model has been refitted and the judges measured again, so they get a new try.
RATINGS_TO_RESUME = 128
_RATINGS, _RUNS = 1000, 100
_ALPHA = 0.05
_FATES = {VersionState.REJECTED: "the gate rejected it", VersionState.ROLLED_BACK: "it was rolled back"}


def setup_of(config: Config, state: AgentState) -> str:
    """A hash of what the rewards are. What was found against other ones says nothing of these."""
    agent = config.agents[state.name]
    judges = {name: config.judges[name].model for name in agent.judges}
    own_prompt = state.revision if judges and not agent.rubric else None
    facts = [sorted(agent.practice.rewards if agent.practice else ()), judges, agent.rubric, own_prompt]
    return json_digest([config.engine.model, *facts])


def why_stop(config: Config, store: Store, state: AgentState) -> str | None:
    setup, trust = setup_of(config, state), store.raters.trust(state.name)

    def was_ranked(metrics: Json) -> bool:
        return KEY in metrics and metrics[KEY]["ranked"] > 0 and metrics[KEY]["setup"] == setup

    ratings = trust.counted(store.ratings.latest(state.name, _RATINGS))
    for run in store.runs.newest(state.name, _RUNS):
        if was_ranked(run.metrics) and _lost_its_calls(run) and _is_recent(run.created, None, ratings):
            return f"a run that trained on them made no version ({run.reason})"

    versions = sorted(store.registry.versions(state.name), key=lambda each: each.created)
    practised = [each for each in versions if was_ranked(each.evidence)]
    for version in reversed(practised):
        if version.state in _FATES and _is_recent(version.created, version.name, ratings):
            return f"{version.name} was trained on them, and {_FATES[version.state]} ({version.reason})"

    shaped = {each.name for each in practised}
    for version in versions:
        shaped |= {version.name} if version.parent in shaped else set()
    others = {BASE, *(each.name for each in versions)} - shaped
    comparable = [each for each in ratings if each.revision == state.revision and not each.pinned]
    arms = [arm_of([e for e in comparable if e.version in side], trust, config.raters) for side in (shaped, others)]
    if (change := difference(arms[0], arms[1], _ALPHA)) and change.high < 0:
        return f"approval fell from {arms[1].mean:.0%} to {arms[0].mean:.0%} in the versions that were trained on them"
    return None


def _lost_its_calls(run: Run) -> bool:
    """Weights that make far fewer valid calls are refused before they reach the gate."""
    before, after = (run.metrics.get(each, {}).get("valid_calls") for each in ("before", "after"))
    return run.status == "skipped" and None not in (before, after) and bool(after < before)


def _is_recent(made: float, version: str | None, ratings: Sequence[Rating]) -> bool:
    """Whether few ratings have come since it was made, and since the last of its own."""
    ended = max([made, *(each.created for each in ratings if each.version == version)])
    return len({each.interaction for each in ratings if each.created > ended}) < RATINGS_TO_RESUME
