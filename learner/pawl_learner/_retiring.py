"""Finds the lessons that a version no longer needs."""

from random import Random

from pawl_core._records import Lesson
from pawl_core._store import Store
from pawl_core._store.registry import Line
from pawl_learner._gate.likelihoods import leanings
from pawl_learner._policy import Policy
from pawl_learner._selection import read_all
from pawl_learner._turns import TurnReader

# Without the lesson, a version must be this sure of the choices that it calls for, or else of each of its words.
SURE = 0.8
_TRIED_PER_RUN = 64


def mastered(policy: Policy, store: Store, line: Line, reader: TurnReader) -> list[Lesson]:
    """By the weights that the policy holds, which descend from the head. The operator's own words never retire."""
    inherited = store.lineage.ancestors(line.name, line.head)
    needed = [each for each in store.lessons.of(line.name) if not each.edited and each.learned_by not in inherited]
    tried = Random(line.versions_made).sample(needed, min(len(needed), _TRIED_PER_RUN))
    rated = read_all(reader, {each.interaction for each in tried if each.interaction}, {})
    targets = {each.id: each.samples[0] for each in rated if each.samples[0].approval > 0.5}
    sure = {
        interaction
        for (interaction, target), leaning in zip(targets.items(), leanings(policy, [*targets.values()]), strict=True)
        if (leaning.same if target.has_choices else leaning.wording) >= SURE
    }
    return [each for each in tried if each.interaction in sure]
