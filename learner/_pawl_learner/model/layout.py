"""Chooses how each training process holds the frozen model, from an estimate of the memory that each way takes."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from _pawl_core import PawlError
from _pawl_core.config import LearnerConfig
from _pawl_learner.model import four_bit
from _pawl_learner.model.block_weights import large_weights
from _pawl_learner.model.capacity import CPU_MEMORY_SHARE, logit_bytes, machine_memory, states_per_token
from _pawl_learner.model.policy import adapter_targets

# The sample to leave room for, unless `learner.max_sample_tokens` is set, and the one to settle for.
_USUAL_TOKENS, _FEWEST_TOKENS = 4096, 512
# Where 4 bits save less than this share of the memory, as on a small model, settling for short samples comes first.
_WORTH_ROUNDING = 1 / 3
# For kernels' workspace and fragmentation.
_MARGIN = 1.1
# The adapter, Adam's two moments, the run's starting point, and the gradient as it is summed.
_ADAPTER_COPIES = 8


@dataclass(frozen=True)
class Layout:
    four_bit: bool
    sharded: bool

    @property
    def is_whole(self) -> bool:
        return not (self.four_bit or self.sharded)


# In order of preference. Sharding costs only time, while 4 bits change what the model computes.
LAYOUTS = {
    "whole": Layout(four_bit=False, sharded=False),
    "sharded": Layout(four_bit=False, sharded=True),
    "4bit": Layout(four_bit=True, sharded=False),
    "4bit-sharded": Layout(four_bit=True, sharded=True),
}


def device_memory(device: torch.device, share: float | None) -> int:
    """The bytes that one training process may use. Not what is free now, so that each run makes the same choice."""
    if device.type in ("cuda", "xpu"):
        return int(torch.get_device_module(device).get_device_properties(device).total_memory * (share or 1))
    return int(machine_memory() * (share or CPU_MEMORY_SHARE) / int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def choose_layout(
    settings: LearnerConfig, skeleton: Any, dtype: torch.dtype, memory: int, processes: int
) -> tuple[Layout, str]:
    """Returns the layout, and a line for the log. One that `settings` name is tried whatever the estimate says."""
    usual = settings.max_sample_tokens or _USUAL_TOKENS
    usual = min(usual, getattr(skeleton.config.get_text_config(), "max_position_embeddings", usual))
    possible = [name for name, layout in LAYOUTS.items() if processes > 1 or not layout.sharded]

    def needed(name: str, tokens: int) -> int:
        return memory_needed(LAYOUTS[name], settings, skeleton, dtype, processes, tokens)

    def figures(name: str, tokens: int) -> str:
        need = f"about {needed(name, tokens) / 2**30:.1f} GiB for a sample of {tokens} tokens"
        return f'"{name}" takes {need}, and each training process has {memory / 2**30:.1f} GiB'

    if (stated := settings.base_weights) != "auto":
        if stated not in possible:
            advice = "start the learner with `torchrun --standalone --nproc-per-node N -m pawl_cli learn`"
            raise PawlError(f'learner.base_weights: "{stated}" needs several processes; {advice}')
        return LAYOUTS[stated], f"learner.base_weights is set: {figures(stated, usual)}"
    fewest = min(usual, _FEWEST_TOKENS)
    tries = [(name, tokens) for tokens in (usual, fewest) for name in possible]
    if not settings.max_sample_tokens and needed("4bit", usual) > (1 - _WORTH_ROUNDING) * needed("whole", usual):
        tries.sort(key=lambda each: LAYOUTS[each[0]].four_bit)
    for name, tokens in tries:
        if needed(name, tokens) <= memory:
            return LAYOUTS[name], f"learner.base_weights was chosen to fit: {figures(name, tokens)}"
    smallest = min(possible, key=lambda name: needed(name, fewest))
    advice = "raise learner.memory_share, train on more devices, or set learner.base_weights to try all the same"
    raise PawlError(f"engine.model is too large to train here: even {figures(smallest, fewest)}; {advice}")


def memory_needed(
    layout: Layout, settings: LearnerConfig, skeleton: Any, dtype: torch.dtype, processes: int, tokens: int
) -> int:
    """An estimate of the main process's peak, in bytes. `benchmarks.sizing` compares it with a count."""
    shape = skeleton.config.get_text_config()
    blocks = [sum(slot.weight.numel() for slot in slots) for slots in large_weights(skeleton)]
    stored = four_bit.BYTES_PER_WEIGHT if layout.four_bit else dtype.itemsize
    weights = (sum(each.numel() for each in skeleton.parameters()) - sum(blocks)) * dtype.itemsize
    weights += sum(blocks) * stored / (processes if layout.sharded else 1)
    # The block that is running: the buffer that it is gathered into, FSDP2's copy and Pawl's, and its 4 bits unpacked.
    weights += max(blocks) * (3 * stored * layout.sharded + dtype.itemsize * layout.four_bit)

    targets = adapter_targets(skeleton, settings.depth)
    adapter = 4 * settings.rank * sum(sum(skeleton.get_submodule(name).weight.shape) for name in targets)

    step = tokens * states_per_token(shape, settings.depth) * dtype.itemsize + logit_bytes(shape, tokens)
    # The probe has one block, or the embeddings, in float32 too.
    probe = 0 if dtype == torch.float32 else 4 * max(*blocks, shape.vocab_size * shape.hidden_size)
    return int(_MARGIN * (weights + _ADAPTER_COPIES * adapter + max(step, probe)))
