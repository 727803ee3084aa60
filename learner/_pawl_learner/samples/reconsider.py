"""Reads skipped ratings again once anything that may have caused the skip has changed."""

from importlib.metadata import version

from _pawl_core import json_digest
from _pawl_core.config import Config
from _pawl_learner.model.capacity import machine_memory
from _pawl_learner.samples.builder import TurnReader
from _pawl_learner.samples.select import learnable_among
from _pawl_learner.types import UnlearnableError
from _pawl_store import AgentState, Store

_BATCH = 256


def circumstances_of(config: Config, store: Store, state: AgentState) -> str:
    """A hash of all that decides whether one of the agent's ratings can be learned from."""
    facts = [
        version("pawl-gateway"),
        state.revision,
        config.engine.model,
        config.engine.image_settings,
        machine_memory() >> 30,
        config.learner.model_dump(
            include={"max_sample_tokens", "memory_share", "device", "dtype", "depth", "base_weights"}
        ),
        config.agents[state.name].signals.model_dump(),
        config.agents[state.name].thinking,
        config.raters.model_dump(),
        config.privacy.model_dump(include={"filter", "name_model"}),
        store.raters.hashed_standings(),
        sorted(store.judgements.trusted(state.name)),
        [each.id for each in store.quarantines.of(state.name)],
        store.frozen_sets.of(state.name),
    ]
    return json_digest(facts)


def reconsider(store: Store, agent: str, reader: TurnReader, circumstances: str) -> None:
    """Requeues the skipped ratings that can now be learned from, and updates the reason of the others."""
    while skipped := store.training_queue.skipped_under_other_setup(agent, circumstances, _BATCH):
        faults: dict[str, UnlearnableError] = {}
        learnable = learnable_among(store, reader, skipped, faults)
        store.training_queue.requeue_skipped(
            learnable, {each: str(fault) for each, fault in faults.items()}, circumstances
        )
