"""Loads the base model, the same way for the engine and the learner. Needs the extra `learn`."""

import ctypes
import gc
import platform
from contextlib import suppress
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoTokenizer, ProcessorMixin

from _pawl_core.errors import PawlError
from _pawl_core.modeling import QuantisedError, has_vision_tower, loading, read_config, read_model

# Goes before a chat template that takes a message's content only as a list of parts, as SmolVLM's first did.
_TEXT_AS_PARTS = """{%- set listed = namespace(messages=[]) %}{%- for each in messages %}
{%- set parts = [{"type": "text", "text": each.content}] if each.content is string else each.content %}
{%- set listed.messages = listed.messages + [dict(each, content=parts)] %}
{%- endfor %}{%- set messages = listed.messages -%}"""


def load_model(name: str, device: str, dtype: str = "float32", memory_share: float | None = None) -> tuple[Any, Any]:
    """Returns the frozen model and its tokenizer."""
    tokenizer = load_tokenizer(name)
    try:
        return load_weights(name, device, dtype, memory_share), tokenizer
    except QuantisedError as error:
        advice = "serve it on vLLM, with engine.vllm_command, or choose the unquantised model"
        raise PawlError(f"engine.model: {error}; {advice}") from error


def load_weights(name: str, device: str, dtype: str, memory_share: float | None, setting: str = "engine.model") -> Any:
    """Errors say that `name` came from `setting`."""
    target = pick_device(device)
    if target.type == "cpu":
        # Denormal floats, common in softmax tails, slow a CPU several times over.
        torch.set_flush_denormal(True)
    elif target.type == "cuda":
        # cuDNN would round a float32 convolution's inputs to 10 bits, which shows in a vision model's logprobs.
        torch.backends.cudnn.allow_tf32 = False
        if memory_share:
            torch.cuda.set_per_process_memory_fraction(memory_share, target.index)
    try:
        with loading(name, setting):
            model = read_model(name, pick_dtype(dtype, target, read_config(name).dtype))
        return model.to(target).eval().requires_grad_(False)
    except torch.OutOfMemoryError:
        advice = "free some, or raise learner.memory_share" if memory_share else "free some, or choose a smaller model"
        raise PawlError(f"{setting}: {name!r} does not fit in the memory of {target}; {advice}") from None


def suits_onednn(weight: torch.Tensor) -> bool:
    return weight.is_cpu and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def load_tokenizer(name: str) -> Any:
    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name)
        tokenizer.has_vision_tower = has_vision_tower(name)
        if tokenizer.has_vision_tower:
            tokenizer.chat_template = _vision_template(name, tokenizer)
    if not tokenizer.chat_template:
        raise PawlError(f"engine.model: {name!r} has no chat template; choose an instruction-tuned model")
    return tokenizer


def _vision_template(name: str, tokenizer: Any) -> Any:
    """As on vLLM: the processor's template, and the tokenizer's for a request with tools."""

    def taking_text(template: str) -> str:
        probe = [{"role": "user", "content": "zq"}]
        with suppress(TemplateError, TypeError):
            if "zq" in tokenizer.apply_chat_template(probe, chat_template=template, tokenize=False):
                return template
        return _TEXT_AS_PARTS + template

    own = tokenizer.chat_template
    processors = ProcessorMixin.get_processor_dict(name)[0].get("chat_template") or own
    if not isinstance(processors, str) or isinstance(own, dict):
        return own
    if own in (None, processors):
        return taking_text(processors)
    return {"default": taking_text(processors), "tool_use": taking_text(own)}


def pick_dtype(name: str, device: torch.device, stored: object) -> torch.dtype:
    """For "auto", bf16 where the device has instructions for it. A CPU takes it only if the model is `stored` so."""
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cpu":
        has_bf16 = stored == torch.bfloat16 and torch.cpu.get_capabilities().get("avx512_bf16")
    else:
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(False)
    return torch.bfloat16 if has_bf16 else torch.float32


def pick_device(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    device = torch.device(name)
    if device.type == "cpu":
        # Without an index: moving a tensor to Accelerate's "cpu:0" would copy it.
        return torch.device("cpu")
    if accelerator is None or accelerator.type != device.type:
        raise PawlError(f'the device {name!r} is not available here; use "auto" or "cpu"')
    if (device.index or 0) >= (count := torch.accelerator.device_count()):
        raise PawlError(f"the device {name!r} is not available here; the last is {device.type}:{count - 1}")
    return device


def stop_token_ids(model: Any, tokenizer: Any) -> frozenset[int]:
    configured = model.generation_config.eos_token_id
    ids = [*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id]
    return frozenset(token for token in ids if token is not None)


def release_memory() -> None:
    """Returns freed tensors' memory to the system, so that the other processes can use it."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
