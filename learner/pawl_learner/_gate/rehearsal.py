"""Keeps general ability while training, by rehearsing the base model's own answers (DPH-RL)."""

from torch import Tensor

from pawl_core._config import Config
from pawl_environments._arena import Arena
from pawl_learner._gate.asking import Question, ask_all
from pawl_learner._gate.questions import REHEARSED
from pawl_learner._practice.losses import Tokens
from pawl_learner._reading import Vocabulary
from pawl_learner._samples import Credit, Reply, Sample

_WEIGHT = 0.5
_MAX_TOKENS = 32


def forward_kl(tokens: Tokens) -> Tensor:
    """An estimate of KL(base || policy) from the base model's samples. It has no gradient while the two agree."""
    log_ratio = tokens.logprobs - tokens.behaviour
    return log_ratio.exp() - 1 - log_ratio


def base_answers(config: Config, arena: Arena, vocabulary: Vocabulary) -> list[Sample]:
    questions = [
        Question([{"role": "user", "content": text}], [], {"temperature": 1, "max_tokens": _MAX_TOKENS, "seed": seed})
        for seed, text in enumerate(REHEARSED)
    ]
    return [
        Sample((), [Reply(step.prompt_token_ids, step.token_ids)], 1, _WEIGHT, Credit(forward_kl, [], step.logprobs))
        for step in ask_all(config, arena, None, questions)
        if step.tokens_are_complete() and step.token_ids and vocabulary.knows(step.prompt_token_ids + step.token_ids)
    ]
