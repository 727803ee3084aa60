"""TRL's `GRPOTrainer`, on the model and the adapter that the learner would train."""

import math
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

from datasets import Dataset
from peft.tuners.lora import LoraLayer
from transformers import TrainerCallback
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer

from _pawl_core import Json
from _pawl_core.config import Config
from _pawl_core.models import load_model
from _pawl_learner.model.policy import Policy
from benchmarks._trl import one_pass

# TRL keeps the activations of every episode in a pass, and 16 take over 20 GiB. It still samples a whole step at once.
_EPISODES_AT_ONCE = 4


class TrlGrpo:
    def __init__(self, config: Config) -> None:
        self._folder, learner = config.data_dir, config.learner
        base, tokenizer = load_model(config.engine.source, learner.device, learner.dtype)
        attention = base.config._attn_implementation
        self.policy = Policy(base, tokenizer, learner.rank, learner.depth)
        self.policy.reset()
        # TRL needs stock attention.
        self.policy.model.set_attn_implementation(attention)
        self.policy.model.activation_checkpointing_disable()
        self.policy.shares_prefixes = False
        # TRL samples outside autocast, where PEFT must cast a bf16 model's states for the float32 adapter.
        for layer in self.policy.model.modules():
            if isinstance(layer, LoraLayer):
                layer.cast_input_dtype_enabled = True

    def prompt(self, messages: list[Json], tools: list[Json]) -> str:
        options = {"tools": tools or None, "add_generation_prompt": True, "tokenize": False}
        return str(self.policy.tokenizer.apply_chat_template(messages, **options))

    def train(
        self,
        rows: list[Json],
        rewards: Callable[..., list[float]],
        group_size: int,
        groups_per_batch: int,
        callbacks: Sequence[TrainerCallback] = (),
        **settings: Any,
    ) -> None:
        """One pass over the rows, in their order. What `settings` leaves out of its method is TRL's default."""
        model, tokenizer = self.policy.model, self.policy.tokenizer
        at_once = math.gcd(group_size * groups_per_batch, _EPISODES_AT_ONCE)
        config = GRPOConfig(
            self._folder,
            num_generations=group_size,
            per_device_train_batch_size=at_once,
            gradient_accumulation_steps=group_size * groups_per_batch // at_once,
            shuffle_dataset=False,
            **one_pass(model),
            **settings,
        )
        with redirect_stdout(StringIO()):
            dataset = Dataset.from_list(rows)
            GRPOTrainer(model, rewards, config, dataset, processing_class=tokenizer, callbacks=[*callbacks]).train()
