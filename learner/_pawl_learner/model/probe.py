"""Makes what an engine is checked with: a version's probe, and a random adapter for `pawl doctor`."""

from pathlib import Path

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from _pawl_core import Json, Probe
from _pawl_core.config import Config
from _pawl_learner.model.policy import Policy, adapter_targets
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


def write_trial_adapter(config: Config, folder: Path) -> None:
    rank = config.learner.rank
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(config.engine.source))
    targets = adapter_targets(model, config.learner.depth)
    generator, weights = torch.Generator().manual_seed(0), {}
    for name in targets:
        outputs, inputs = model.get_submodule(name).weight.shape
        for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            # Each layer then adds a tenth of its input's size, which no rounding hides.
            weight = torch.randn(shape, generator=generator) * (0.1 / shape[1]) ** 0.5
            weights[f"base_model.model.{name}.lora_{half}.weight"] = weight
    LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, task_type="CAUSAL_LM").save_pretrained(str(folder))
    save_file(weights, folder / "adapter_model.safetensors")
