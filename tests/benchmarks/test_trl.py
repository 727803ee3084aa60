"""The baselines train on packed batches. If that changed what TRL learns, the comparison would be unfair."""

import pytest
import torch
from datasets import Dataset
from trl.trainer.kto_config import KTOConfig
from trl.trainer.kto_trainer import KTOTrainer
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

from _pawl_core.models import load_model
from _pawl_learner.model.policy import Policy
from benchmarks._trl import one_pass, pack_batches, scoring_replies_only

ROWS = {
    "prompt": ["Route this: my card is late", "Route this: a refund", "Route this: a refund", "Hello"],
    "completion": [" cards", " the payments desk", " cards", " there"],
    "label": [True, True, False, False],
}


@pytest.mark.parametrize(("trainer", "config"), [(SFTTrainer, SFTConfig), (KTOTrainer, KTOConfig)])
def test_packing_a_batch_does_not_change_what_a_trainer_learns(tiny_model, tmp_path, trainer, config):
    def learned(*, packed):
        base, tokenizer = load_model(str(tiny_model), "cpu")
        policy = Policy(base, tokenizer, rank=4, depth=1)
        policy.reset()
        base.activation_checkpointing_disable()
        if packed:
            pack_batches(policy)
        else:
            base.set_attn_implementation("sdpa")
        rows = Dataset.from_dict(ROWS).remove_columns(["label"] if trainer is SFTTrainer else [])
        settings = config(tmp_path, optim="sgd", learning_rate=1, **one_pass(base) | {"num_train_epochs": 2})
        trainer(policy.model, args=settings, train_dataset=rows, processing_class=tokenizer).train()
        return torch.cat([weight.flatten() for name, weight in policy.weights.items() if "lora_B" in name])

    plain = learned(packed=False)
    assert plain.norm() > 0
    with scoring_replies_only():
        assert (learned(packed=True) - plain).norm() < 1e-3 * plain.norm()
