"""Loads the model with its weights in the form that suits the processor."""

import logging
import platform
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache

from _pawl_core import PawlError, first_line
from _pawl_core.config import EngineConfig
from _pawl_core.modeling import ImageProcessor, VisionTower, loading, read_config
from _pawl_core.models import load_model, pick_dtype, release_memory
from _pawl_engine.embedded.calibration import sample_sequences
from _pawl_engine.embedded.layers import StepState, replace_layers
from _pawl_engine.embedded.lora import Targets

log = logging.getLogger(__name__)

# A narrower model's time goes to Python and not to its weights, so rounding them would gain nothing.
_MIN_ROUNDED_WIDTH = 512
_IMAGE_CACHE_BYTES = 256 * 2**20


@dataclass(frozen=True)
class ServedModel:
    model: Any
    tokenizer: Any
    dtype: str
    state: StepState
    targets: Targets
    tower: VisionTower


def load_for_serving(config: EngineConfig) -> ServedModel:
    with loading(config.source):
        checkpoint = read_config(config.source)
    is_narrow = getattr(checkpoint.get_text_config(), "hidden_size", 0) < _MIN_ROUNDED_WIDTH
    if config.dtype != "float32" and not (config.dtype == "auto" and is_narrow):
        # In the checkpoint's own dtype, the weights are mapped from its file and not copied.
        stored = {torch.bfloat16: "bfloat16", torch.float16: "float16"}.get(checkpoint.dtype, "float32")
        try:
            return _load(config, stored, config.dtype)
        except (RuntimeError, AttributeError, LookupError, TypeError, ValueError) as error:
            problem = f"{config.model!r} does not run here with rounded weights ({first_line(error)})"
            if config.dtype != "auto":
                raise PawlError(f'engine.dtype: {problem}; use "auto" or "float32"') from error
            log.warning("%s, so it is served in float32", problem)
        release_memory()
    return _load(config, "float32", "float32")


def _load(config: EngineConfig, stored: str, dtype: str) -> ServedModel:
    model, tokenizer = load_model(config.source, config.device, stored)
    dtype = _quickest_dtype(model.device) if dtype == "auto" else dtype
    # The tower is never rounded to 8 bits.
    tower_dtype = pick_dtype("float32" if dtype == "float32" else "auto", model.device, model.dtype)
    processor = ImageProcessor(model.config, tokenizer, config.image_settings)
    processor.check_settings()
    tower, state = VisionTower(model, processor, tower_dtype, _IMAGE_CACHE_BYTES), StepState()
    targets = replace_layers(model, dtype, state, sample_sequences(tokenizer))
    if dtype != "float32":
        _try_out(model)
    return ServedModel(model, tokenizer, dtype, state, targets, tower)


def _quickest_dtype(device: torch.device) -> str:
    if device.type == "cpu":
        is_arm = platform.machine().lower() in ("arm64", "aarch64")
        return "int8" if is_arm or torch.backends.cpu.get_cpu_capability().startswith("AVX") else "float32"
    has_bf16 = device.type == "mps" or (device.type == "cuda" and torch.cuda.is_bf16_supported(False))
    return "bfloat16" if has_bf16 else "float32"


@torch.inference_mode()
def _try_out(model: Any) -> None:
    """Reads a prompt and then one token, which finds a kernel that is missing, and a layer that reads its weights."""
    cache = DynamicCache(config=model.config)
    for positions in torch.arange(33, device=model.device)[None].split(32, dim=1):
        output = model(input_ids=positions, position_ids=positions, cache=cache, use_cache=True, logits_to_keep=1)
        if output.logits.isnan().any():
            raise RuntimeError("its logits are not numbers")
