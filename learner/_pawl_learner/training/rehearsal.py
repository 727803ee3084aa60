"""Keeps general ability while training, by rehearsing the base model's own answers (DPH-RL)."""

import logging
from collections.abc import Callable
from random import Random

from _pawl_core import ApiError, Json
from _pawl_core.chat import fit_thinking, template_options
from _pawl_core.config import Config
from _pawl_core.formats import DEFAULT_THOUGHT_TOKENS
from _pawl_learner.model.microbatches import per_completion
from _pawl_learner.model.policy import Policy
from _pawl_learner.objectives.distill import Distill
from _pawl_learner.samples.general_prompts import QUICKLY_ANSWERED, REHEARSED
from _pawl_learner.samples.generate import GenerationRequest, generate_all
from _pawl_learner.samples.thinking import thought_of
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
        # By whether the agent's config switches thinking on or off, where that makes a difference.
        self._samples: dict[bool | None, list[Sample]] = {}

    def sampler(self, agent: str, policy: Policy, rng: Random) -> Callable[[], list[Sample]]:
        """Returns a function that draws what to add to a gradient step."""
        count = self._config.gate.rehearsal if self._config.gated else 0
        thinking = self._config.agents[agent].thinking if policy.vocabulary.format.thinking_on else None
        if count and not self._samples.get(thinking):
            try:
                settings = fit_thinking({}, policy.vocabulary.format, thinking)
                self._samples[thinking] = as_the_base_model(policy, self._base_answers(agent, policy, settings))
            except ApiError as error:
                log.warning("%s: training without rehearsal: %s", agent, error)
        samples = self._samples.get(thinking, [])
        return lambda: rng.sample(samples, min(count, len(samples)))

    def _base_answers(self, agent: str, policy: Policy, settings: Json) -> list[Completion]:
        """How each reply begins and, where a thought was finished, how that ends and the answer begins."""
        vocabulary, sampling = policy.vocabulary, settings | {"temperature": 1, "max_tokens": _MAX_TOKENS}
        room = DEFAULT_THOUGHT_TOKENS if vocabulary.format.thinks_under(template_options(settings)) else 0
        questions = [
            GenerationRequest(
                [{"role": "user", "content": text}], [], sampling | {"seed": seed}, room * (text in QUICKLY_ANSWERED)
            )
            for seed, text in enumerate(REHEARSED)
        ]
        with open_rollout_runner(self._config, self._store, agent, _CONCURRENCY, vocabulary.format) as runner:
            steps = generate_all(self._config, runner, None, questions)
        answers = []
        for step in steps:
            prompt, tokens = step.prompt_token_ids, step.token_ids
            if prompt and tokens and vocabulary.knows(prompt + tokens):
                answers.append(Completion(prompt, tokens[:_MAX_TOKENS]))
                if (thought := thought_of(step, vocabulary)).text and thought.is_finished:
                    start = max(thought.length - _MAX_TOKENS // 2, 0)
                    answers.append(Completion(prompt + tokens[:start], tokens[start : thought.length + _MAX_TOKENS]))
        return answers


def as_the_base_model(policy: Policy, completions: list[Completion]) -> list[Sample]:
    """Samples that distil the base model's distribution over these completions."""
    with policy.as_base():
        return per_completion(
            policy, completions, lambda each, logits: Sample([each], Distill.towards(logits), _WEIGHT)
        )
