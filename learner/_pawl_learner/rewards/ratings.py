"""The ratings that a reward model may be fitted to. Each run reads them afresh, and stores no model."""

from statistics import fmean

from _pawl_control.release import run_weights
from _pawl_core import conversation_steps
from _pawl_core.config import Config
from _pawl_learner.rewards.features import confidence_of, features_of
from _pawl_learner.rewards.reward_model import Rated
from _pawl_learner.samples.builder import TurnReader
from _pawl_learner.samples.select import Selection
from _pawl_learner.types import UnlearnableError
from _pawl_store import Rating, Store

_RATINGS = 1000
_LEAST_WEIGHT = 1e-3


def rated_turns(config: Config, store: Store, agent: str, reader: TurnReader, selection: Selection) -> list[Rated]:
    """Returns the latest that training may use too, oldest first. So the gate's held-out ones are not among them."""
    earlier = {each.interaction for each in store.training_queue.replayable(agent, _RATINGS)}
    ratings = {each: _by_people(store, reader, each) for each in sorted(earlier | selection.learnable)[-_RATINGS:]}
    weights = run_weights([each for own in ratings.values() for each in own], reader.trust, config.raters)
    turns = []
    for name, own in ratings.items():
        logged = store.interactions.get(name, images=False) if own else None
        if not (logged and (steps := conversation_steps(logged.steps))):
            continue
        try:
            reader.check(logged)
        except UnlearnableError:
            continue
        strengths = [max(reader.trust.weight(each), _LEAST_WEIGHT) * reader.trust.strength(each) for each in own]
        approval = fmean([each.approval for each in own], strengths)
        weight = max(weights[name] * max(map(reader.trust.strength, own)), _LEAST_WEIGHT)
        features = features_of(reader.revision_updater.step(steps[-1])) | confidence_of(steps)
        turns.append(Rated(name, logged.conversation, features, approval, weight))
    return turns


def _by_people(store: Store, reader: TurnReader, interaction: str) -> list[Rating]:
    """Those of the whole turn, less any that are blocked or quarantined. A judge's would only copy that judge."""
    counted = reader.trust.counted(store.ratings.of(interaction))
    return [each for each in counted if each.source != "judge" and not each.part and not each.taught_to]
