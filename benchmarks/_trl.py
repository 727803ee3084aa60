"""What the benchmarks' uses of TRL's trainers have in common."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.utils.rnn import pad_sequence

from _pawl_core import Json
from _pawl_learner.model.head import body_and_head
from _pawl_learner.model.packing import Branches, build_tree
from _pawl_learner.model.policy import Policy


def one_pass(model: Any, *, activation_checkpointing: bool = False) -> Json:
    """A trainer's settings for one pass, on the model's device and in its dtype, that saves and reports nothing."""
    return {
        "num_train_epochs": 1,
        "use_cpu": model.device.type == "cpu",
        "bf16": model.dtype == torch.bfloat16,
        "activation_checkpointing": activation_checkpointing,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def scoring_replies_only() -> AbstractContextManager[object]:
    """Has `SFTTrainer` and `KTOTrainer` skip the prompts' logits, which they discard. They do so only on a GPU."""
    return patch("trl.trainer.utils._use_triton", return_value=True)


def pack_batches(policy: Policy) -> None:
    """Has the model compute each right-padded batch as one prefix tree. A trainer gets the same result, sooner."""
    if not policy.shares_prefixes:
        return
    body, _ = body_and_head(policy.model.get_base_model())
    forward = body.forward

    def over_tree(input_ids: torch.Tensor, attention_mask: torch.Tensor, **_: object) -> Any:
        tree = build_tree([row[mask.bool()].tolist() for row, mask in zip(input_ids, attention_mask, strict=True)])
        tokens, positions = (input_ids.new_tensor([each]) for each in (tree.tokens, tree.positions))
        output = forward(tokens, position_ids=positions, branches=Branches(tree, policy.device), use_cache=False)
        output.last_hidden_state = pad_sequence([output.last_hidden_state[0, path] for path in tree.paths], True)
        return output

    body.forward = over_tree
