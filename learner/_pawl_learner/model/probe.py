"""Makes the probe with which an engine proves that it serves an adapter."""

import torch

from _pawl_core import Json, Probe
from _pawl_learner.model.policy import Policy
from _pawl_learner.types import Completion

# Fixed, so that a version's record holds no user's words.
_MESSAGES: list[Json] = [
    {"role": "system", "content": "You are a careful assistant."},
    {"role": "user", "content": "What should happen next?"},
]
_TOP_LOGPROBS = 10


@torch.no_grad()
def make_probe(policy: Policy) -> Probe:
    prompt = policy.tokenizer.apply_chat_template(_MESSAGES, add_generation_prompt=True, return_dict=False)

    def top_logprobs() -> list[float]:
        return policy.logits([Completion(prompt, tokens=[0])])[0].log_softmax(0).topk(_TOP_LOGPROBS).values.tolist()

    # Rounding in bf16 moves logprobs by more than a young adapter does, and would pass for its effect.
    with policy.in_float32():
        with policy.as_base():
            base = top_logprobs()
        return Probe(_MESSAGES, prompt, top_logprobs(), base)
