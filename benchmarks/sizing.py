"""The learner's memory for one long conversation on large models, counted on tensors that hold no data.

With a CUDA device, the cases of one process are run on it too.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakKeyDictionary

import click
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from _pawl_core.config.learning import LearnerConfig
from _pawl_learner.model.block_weights import BlockWeights
from _pawl_learner.model.layout import LAYOUTS, memory_needed
from _pawl_learner.model.policy import Policy
from _pawl_learner.model.shards import Shards
from _pawl_learner.objectives.likelihood import token_logprobs
from _pawl_learner.types import Completion
from benchmarks._gpu_memory import measure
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
_LARGER = QWEN3_8B | {"num_attention_heads": 64}
# Qwen3-8B, Qwen3-32B and Llama-3.3-70B.
SHAPES: dict[str, dict[str, Any]] = {
    "8b": QWEN3_8B | {"model_type": "qwen3"},
    "32b": _LARGER | {"model_type": "qwen3", "hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64},
    "70b": _LARGER
    | {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    | {"vocab_size": 128256},
}
# Each has a model, its `learner.base_weights` and the number of processes.
CASES = {
    "8b": ("8b", "whole", 1),
    "32b_4bit": ("32b", "4bit", 1),
    "70b_sharded": ("70b", "sharded", 4),
    "70b_4bit_sharded": ("70b", "4bit-sharded", 4),
}
_CPU, _GIB = torch.device("cpu"), 2**30


class Held(TorchDispatchMode):
    """The most bytes that tensors held at once. torch's own MemTracker fails on frozen weights."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.peak = self._at_most = 0
        self._alive: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self._count(weights)

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        self._count(each for each in tree_leaves(result) if isinstance(each, torch.Tensor))
        return result

    def _count(self, tensors: Iterable[torch.Tensor]) -> None:
        storages = {each.untyped_storage() for each in tensors if not (isinstance(each, DTensor) or each.is_meta)}
        for storage in storages:
            self._at_most += storage.nbytes() - self._alive.get(storage, 0)
            self._alive[storage] = storage.nbytes()
        if self._at_most > self.peak:
            # Sizes are read afresh, since FSDP2 empties a storage in place.
            self._alive.update({each: each.nbytes() for each, size in self._alive.items() if size != each.nbytes()})
            self._at_most = sum(self._alive.values())
            self.peak = max(self.peak, self._at_most)


class _AlwaysGranted(Shards):
    def _grant(self, request: int) -> int:
        return request


@contextmanager
def _first_of(processes: int) -> Iterator[Shards | None]:
    """The shards of the first process, in a group whose collectives move no data."""
    dist.init_process_group("fake", rank=0, world_size=processes, store=FakeStore())
    try:
        yield _AlwaysGranted(_CPU, None) if processes > 1 else None
    finally:
        dist.destroy_process_group()


def count(model: str, base_weights: str, processes: int, tokenizer: Any, reply: Completion) -> dict[str, float]:
    """For one process. The peaks are of a forward and backward pass, weights included."""
    settings, layout, dtype = LearnerConfig(), LAYOUTS[base_weights], torch.bfloat16
    with _first_of(processes) as shards:
        blocks = BlockWeights(_CPU, dtype, four_bit=layout.four_bit, shards=shards)
        with torch.device("meta"):
            base = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[model]), dtype=dtype)
            estimate = memory_needed(layout, settings, base, dtype, processes, len(reply.sequence))
            blocks.find_slots(base)
            policy = Policy(base.requires_grad_(False), tokenizer, settings.rank, settings.depth)

        def peak(logprobs: Callable[[], torch.Tensor]) -> int:
            with Held([*policy.model.parameters(), *blocks.tensors]) as held:
                torch.autograd.grad(logprobs().sum(), list(policy.weights.values()))
            return held.peak

        # The meta device has no flash attention, so it would count a whole attention matrix.
        with FakeTensorMode(allow_non_fake_inputs=True):
            policy.device = policy.model.to_empty(device="cpu").device
            policy.weights = {name: policy.model.get_parameter(name) for name in policy.weights}
            if not layout.is_whole:
                blocks.attach(base)
            figures = {
                "weights_gib": base.get_memory_footprint() / _GIB,
                "adapter_gib": sum(weight.nbytes for weight in policy.weights.values()) / _GIB,
                "peak_gib": peak(lambda: token_logprobs(reply, *policy.logits_of_each([reply]))) / _GIB,
                "estimate_gib": estimate / _GIB,
            }
            if layout.is_whole:
                # The peer: the same adapter, with every activation kept and logits at every position.
                policy.model.eval().set_attn_implementation("sdpa")
                tokens = torch.tensor([reply.sequence])
                plain = peak(lambda: policy.model(tokens, use_cache=False).logits.float().log_softmax(-1)) / _GIB
                figures |= {"plain_peak_gib": plain, "memory_ratio": figures["peak_gib"] / plain}
    return figures


@click.command(help=__doc__)
@click.option("--tokens", type=click.IntRange(2), default=16384, show_default=True, help="In the conversation.")
@click.option("--trained", type=click.IntRange(1), default=1024, show_default=True, help="Of those, in the reply.")
@click.option("--case", "cases", type=click.Choice(list(CASES)), multiple=True, help="By default, all.")
@json_option
def main(tokens: int, trained: int, cases: tuple[str, ...], as_json: bool) -> None:
    reply, figures = Completion([1] * (tokens - trained), [1] * trained), {}
    with TemporaryDirectory() as folder:
        tokenizer = tiny.load(tiny.build_model(folder))[1]
    for case in cases or CASES:
        prefix = "" if case == "8b" else f"{case}_"
        model, base_weights, processes = CASES[case]
        own = count(model, base_weights, processes, tokenizer, reply)
        if processes == 1 and torch.cuda.is_available():
            own |= measure(SHAPES[model], base_weights, reply)
        figures |= {prefix + key: value for key, value in own.items()}
    report("sizing", figures, as_json)


if __name__ == "__main__":
    main()
