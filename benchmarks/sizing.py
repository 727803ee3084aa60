"""The learner's memory for one long conversation on an 8B model, counted on tensors that hold no data."""

from collections.abc import Callable, Iterable
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakKeyDictionary

import click
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from _pawl_core.config.learning import LearnerConfig
from _pawl_learner.model.policy import Policy
from _pawl_learner.types import Completion
from benchmarks._report import json_option, report
from tests.support import tiny

QWEN3_8B = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": False,
}


class Held(TorchDispatchMode):
    """The most bytes that tensors held at once. torch's own MemTracker fails on frozen weights."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.peak = 0
        self._alive: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self._count(weights)

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        self._count(each for each in tree_leaves(result) if isinstance(each, torch.Tensor))
        return result

    def _count(self, tensors: Iterable[torch.Tensor]) -> None:
        if new := {tensor.untyped_storage() for tensor in tensors}.difference(self._alive):
            self._alive.update({storage: storage.nbytes() for storage in new})
            self.peak = max(self.peak, sum(self._alive.values()))


def pass_gib(policy: Policy, logits: Callable[[], torch.Tensor]) -> float:
    """For a forward and backward pass, weights included."""
    with Held(policy.model.parameters()) as held:
        torch.autograd.grad(logits().float().log_softmax(-1).sum(), list(policy.weights.values()))
    return held.peak / 2**30


@click.command(help=__doc__)
@click.option("--tokens", type=click.IntRange(2), default=16384, show_default=True, help="In the conversation.")
@click.option("--trained", type=click.IntRange(1), default=1024, show_default=True, help="Of those, in the reply.")
@json_option
def main(tokens: int, trained: int, as_json: bool) -> None:
    settings, reply = LearnerConfig(), Completion([1] * (tokens - trained), [1] * trained)
    with TemporaryDirectory() as folder:
        tokenizer = tiny.load(tiny.build_model(folder))[1]
    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **QWEN3_8B), dtype=torch.bfloat16)
        policy = Policy(base.requires_grad_(False), tokenizer, settings.rank, settings.depth)
    # The meta device has no flash attention, so it would count a whole attention matrix.
    with FakeTensorMode(allow_non_fake_inputs=True):
        policy.device = policy.model.to_empty(device="cpu").device
        policy.weights = {name: policy.model.get_parameter(name) for name in policy.weights}
        ours = pass_gib(policy, lambda: policy.logits([reply]))
        # The peer: the same adapter, with every activation kept and logits at every position.
        policy.model.eval().set_attn_implementation("sdpa")
        plain = pass_gib(policy, lambda: policy.model(torch.tensor([reply.sequence]), use_cache=False).logits)
    figures = {
        "weights_gib": sum(weight.nbytes for weight in policy.model.parameters()) / 2**30,
        "adapter_gib": sum(weight.nbytes for weight in policy.weights.values()) / 2**30,
        "peak_gib": ours,
        "plain_peak_gib": plain,
        "memory_ratio": ours / plain,
    }
    report("sizing", figures, as_json)


if __name__ == "__main__":
    main()
