"""Keeps general ability while training, by rehearsing the base model's own answers (DPH-RL)."""

import logging
from collections.abc import Callable
from random import Random

from _pawl_core import ApiError
from _pawl_core.config import Config
from _pawl_learner.model.microbatches import per_completion
from _pawl_learner.model.policy import Policy
from _pawl_learner.objectives.distill import Distill
from _pawl_learner.samples.general_prompts import REHEARSED
from _pawl_learner.samples.generate import GenerationRequest, generate_all
from _pawl_learner.types import Completion, Sample
from _pawl_store import Store
from pawl_environments._rollouts import open_rollout_runner

log = logging.getLogger(__name__)

_WEIGHT = 0.5
_MAX_TOKENS = 32
_CONCURRENCY = 32


class Rehearsal:
    def __init__(self, config: Config, store: Store) -> None:
        self._config = config
        self._store = store
        self._samples: list[Sample] = []

    def sampler(self, agent: str, policy: Policy, rng: Random) -> Callable[[], list[Sample]]:
        """Returns a function that draws what to add to a gradient step."""
        count = self._config.gate.rehearsal if self._config.gated else 0
        if count and not self._samples:
            try:
                self._samples = as_the_base_model(policy, self._base_answers(agent, policy))
            except ApiError as error:
                log.warning("%s: training without rehearsal: %s", agent, error)
        return lambda: rng.sample(self._samples, min(count, len(self._samples)))

    def _base_answers(self, agent: str, policy: Policy) -> list[Completion]:
        sampling = {"temperature": 1, "max_tokens": _MAX_TOKENS}
        questions = [
            GenerationRequest([{"role": "user", "content": text}], [], sampling | {"seed": seed})
            for seed, text in enumerate(REHEARSED)
        ]
        with open_rollout_runner(self._config, self._store, agent, _CONCURRENCY) as runner:
            steps = generate_all(self._config, runner, None, questions)
        answers = (Completion(step.prompt_token_ids, step.token_ids) for step in steps)
        return [each for each in answers if each.prompt and each.tokens and policy.vocabulary.knows(each.sequence)]


def as_the_base_model(policy: Policy, completions: list[Completion]) -> list[Sample]:
    """Samples that distil the base model's distribution over these completions."""
    with policy.as_base():
        return per_completion(
            policy, completions, lambda each, logits: Sample([each], Distill.towards(logits), _WEIGHT)
        )
