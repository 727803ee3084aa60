"""Finds the lessons that a version follows without being shown them."""

import logging
import math
from random import Random

from _pawl_core import ApiError, Lesson, Step, Version
from _pawl_core.chat import same_output
from _pawl_core.config import Config
from _pawl_learner.evaluation.behaviour import Prompt
from _pawl_learner.evaluation.likelihoods import RatingLikelihood, rating_likelihoods
from _pawl_learner.model.policy import Policy
from _pawl_learner.samples.builder import TurnReader
from _pawl_learner.samples.generate import generate_each
from _pawl_learner.samples.select import read_all
from _pawl_store import AgentState, Store
from pawl_environments._rollouts import open_rollout_runner

log = logging.getLogger(__name__)

# Without the lesson in its prompt, a version must give this probability to the right choices, and to the average word.
SURE = 0.8
_TRIED_PER_RUN = 64
_SAMPLED_PER_RUN = 8


def mastered(
    config: Config, store: Store, state: AgentState, policy: Policy, version: Version, reader: TurnReader
) -> list[Lesson]:
    """The policy must have the version's weights. Lessons that the operator wrote never retire."""
    inherited = store.lineage.ancestors(state.name, state.head)
    needed = [each for each in store.lessons.of(state.name) if not each.edited and each.learned_by not in inherited]
    tried = Random(state.versions_made).sample(needed, min(len(needed), _TRIED_PER_RUN))
    rated = read_all(reader, dict.fromkeys(each.interaction for each in tried if each.interaction), {})
    targets = {each.id: each.examples[0] for each in rated if each.examples[0].approval > 0.5}
    likelihoods = rating_likelihoods(policy, list(targets.values()))
    sure = [interaction for interaction, each in zip(targets, likelihoods, strict=True) if _is_sure(each)]
    # Any version is sure of a reply after a thought that leads to it, so it must get there by a thought of its own.
    thinking = {each: step for each in sure if (step := targets[each].thinking_step)}
    learned = (set(sure) - thinking.keys()) | _reproduced(config, store, policy, version, thinking)
    return [each for each in tried if each.interaction in learned]


def _is_sure(likelihood: RatingLikelihood) -> bool:
    return math.exp(min(likelihood.choices.same, likelihood.wording.same / max(likelihood.words, 1))) >= SURE


def _reproduced(config: Config, store: Store, policy: Policy, version: Version, steps: dict[str, Step]) -> set[str]:
    """Of the first few steps, the names of those whose calls or text the version gives by itself."""
    if not (some := list(steps.items())[:_SAMPLED_PER_RUN]):
        return set()
    requests = [Prompt((name, 0), step, needs_a_call=False).request(policy.vocabulary) for name, step in some]
    try:
        with (
            open_rollout_runner(config, store, version.agent, len(some), policy.vocabulary.format) as runner,
            runner.guest_pool.holding(version),
        ):
            answers = generate_each(config, runner, version, requests)
    except ApiError as error:
        log.warning("%s: lessons stay, since %s could not be tried on them: %s", version.agent, version.name, error)
        return set()
    return {name for (name, step), answer in zip(some, answers, strict=True) if answer and same_output(answer, step)}
