"""Loads the base model, the same way for the engine and the learner. Needs the extra `learn`."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging as transformers_logging

from _pawl_core.errors import PawlError, first_line

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def load_model(name: str, device: str, dtype: str = "float32", memory_share: float | None = None) -> tuple[Any, Any]:
    """Returns the frozen model and its tokenizer. "auto" is bf16 on a CUDA device that has it, else float32."""
    tokenizer, target = load_tokenizer(name), _pick_device(device)
    if dtype == "auto":
        dtype = "bfloat16" if target.type == "cuda" and torch.cuda.is_bf16_supported(False) else "float32"
    with _loading(name):
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    if target.type == "cpu":
        # Denormal floats, common in softmax tails, slow a CPU several times over.
        torch.set_flush_denormal(True)
    elif target.type == "cuda" and memory_share:
        torch.cuda.set_per_process_memory_fraction(memory_share, target.index)
    try:
        return model.to(target).eval().requires_grad_(False), tokenizer
    except torch.OutOfMemoryError:
        advice = "free some, or raise learner.memory_share" if memory_share else "free some, or choose a smaller model"
        raise PawlError(f"engine.model: {name!r} does not fit in the memory of {target}; {advice}") from None


def suits_onednn(weight: torch.Tensor) -> bool:
    return weight.is_cpu and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def load_tokenizer(name: str) -> Any:
    with _loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name)
    if not tokenizer.chat_template:
        raise PawlError(f"engine.model: {name!r} has no chat template; choose an instruction-tuned model")
    return tokenizer


@contextmanager
def _loading(name: str) -> Iterator[None]:
    transformers_logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError) as error:
        raise PawlError(f"engine.model: cannot load {name!r}: {first_line(error)}") from error


def _pick_device(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    device = torch.device(name)
    if device.type != "cpu" and (accelerator is None or accelerator.type != device.type):
        raise PawlError(f'the device {name!r} is not available here; use "auto" or "cpu"')
    if device.type != "cpu" and (device.index or 0) >= (count := torch.accelerator.device_count()):
        raise PawlError(f"the device {name!r} is not available here; the last is {device.type}:{count - 1}")
    return device


def has_plain_attention(model: Any) -> bool:
    """Whether each token sees exactly its prefix, through attention alone. Only then can prefixes be shared."""
    config = model.config.get_text_config()
    if layer_types := getattr(config, "layer_types", None):
        unusual = set(layer_types) != {"full_attention"}
    else:
        unusual = bool(getattr(config, "sliding_window", None)) or any(map(_is_recurrent, model.modules()))
    return not unusual and model.is_backend_compatible() and not getattr(config, "attn_logit_softcapping", None)


def adaptable_layers(model: Any) -> dict[str, torch.nn.Linear]:
    """The linear layers that can take LoRA: not the head, nor a recurrent mixer's, whose kernels read weights."""
    head = model.get_output_embeddings()
    return {
        f"{parent_name}.{name}".lstrip("."): layer
        for parent_name, parent in model.named_modules()
        for name, layer in parent.named_children()
        if type(layer) is torch.nn.Linear and layer is not head and not _is_recurrent(parent)
    }


def _is_recurrent(module: torch.nn.Module) -> bool:
    return hasattr(module, "conv1d")


def stop_token_ids(model: Any, tokenizer: Any) -> frozenset[int]:
    configured = model.generation_config.eos_token_id
    ids = [*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id]
    return frozenset(token for token in ids if token is not None)


def reuse_freed_memory() -> None:
    """Keeps freed tensors' pages until `release_memory`. glibc would map and zero new ones for each large tensor."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_memory() -> None:
    """Returns freed tensors' memory to the system, so that the other processes can use it."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
