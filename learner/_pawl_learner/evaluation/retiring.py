"""Finds the lessons that a version no longer needs."""

import math
from random import Random

from _pawl_core import Lesson
from _pawl_learner.evaluation.likelihoods import RatingLikelihood, rating_likelihoods
from _pawl_learner.model.policy import Policy
from _pawl_learner.samples.builder import TurnReader
from _pawl_learner.samples.select import read_all
from _pawl_store import AgentState, Store

# Without the lesson in its prompt, a version must give this probability to the right choices, and to the average word.
SURE = 0.8
_TRIED_PER_RUN = 64


def mastered(policy: Policy, store: Store, state: AgentState, reader: TurnReader) -> list[Lesson]:
    """Returns the lessons that the policy's weights have learned. Those that the operator wrote never retire."""
    inherited = store.lineage.ancestors(state.name, state.head)
    needed = [each for each in store.lessons.of(state.name) if not each.edited and each.learned_by not in inherited]
    tried = Random(state.versions_made).sample(needed, min(len(needed), _TRIED_PER_RUN))
    rated = read_all(reader, {each.interaction for each in tried if each.interaction}, {})
    targets = {each.id: each.examples[0] for each in rated if each.examples[0].approval > 0.5}
    likelihoods = rating_likelihoods(policy, list(targets.values()))
    sure = {interaction for interaction, each in zip(targets, likelihoods, strict=True) if _is_sure(each)}
    return [each for each in tried if each.interaction in sure]


def _is_sure(likelihood: RatingLikelihood) -> bool:
    return math.exp(min(likelihood.choices.same, likelihood.wording.same / max(likelihood.words, 1))) >= SURE
