"""A random adapter for checking an engine. It is made from the model's shapes, without loading its weights."""

from pathlib import Path

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from _pawl_core.config import Config
from _pawl_learner.model.policy import adapter_targets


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
