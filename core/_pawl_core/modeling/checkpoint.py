"""Reads a checkpoint as it was published: a text model or a multimodal wrapper, quantised or not."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from accelerate.utils import patch_environment
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import logging as transformers_logging

from _pawl_core.errors import PawlError, first_line

# The methods that transformers can turn back into plain weights, each with the package that it needs for that.
_DEQUANTISABLE = {
    "fp8": None,
    "mxfp4": None,
    "compressed-tensors": "compressed-tensors",
    "bitsandbytes": "bitsandbytes",
}


class QuantisedError(PawlError):
    """A checkpoint cannot be dequantised here. The message says why, and whoever catches it adds what to do."""


@contextmanager
def loading(name: str, setting: str = "engine.model") -> Iterator[None]:
    transformers_logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise PawlError(f"{setting}: cannot load {name!r}: {first_line(error)}") from error


def read_config(name: str) -> Any:
    return AutoConfig.from_pretrained(name, trust_remote_code=False)


def has_vision_tower(name: str) -> bool:
    """It reads the plain file, since vLLM serves models that transformers does not know."""
    return bool(PreTrainedConfig.get_config_dict(name)[0].get("vision_config"))


def model_class(config: Any) -> Any:
    """A wrapper is loaded as one, so that its layers have the names by which vLLM applies an adapter."""
    return AutoModelForImageTextToText if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else AutoModelForCausalLM


def read_skeleton(name: str) -> Any:
    """The model on the meta device: its layers and their shapes before any quantisation, with no weights."""
    config = read_config(name)
    with torch.device("meta"):
        return _without_towers(model_class(config).from_config(config))


def read_model(name: str, dtype: torch.dtype) -> Any:
    """The model on the CPU, with plain weights, and without the towers that read images and sound."""
    config = read_config(name)
    if quantisation := read_quantisation(name, config):
        return _without_towers(_dequantised(name, config, quantisation, dtype))
    return _without_towers(_from_pretrained(name, config, dtype)[0])


@contextmanager
def without_load_report() -> Iterator[None]:
    """Keeps transformers from listing a checkpoint's unused weights, where some are expected."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)


def read_tower(name: str, dtype: torch.dtype) -> Any:
    """The part of a multimodal model that has `get_image_features`, on the CPU, without its text model."""
    # `accelerate launch --use_fsdp` sets this, and transformers would then read weights on the first process only.
    with loading(name), patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
        config = read_config(name)
        text = config.get_text_config()
        text.num_hidden_layers, text.layer_types = 0, []
        # Quantised checkpoints mostly leave their tower as it was.
        for holder in (config, text):
            vars(holder).pop("quantization_config", None)
        with without_load_report():
            model, report = _from_pretrained(name, config, dtype, ignore_mismatched_sizes=True)
    wrapper = model.base_model
    delattr(wrapper, next(child for child, module in wrapper.named_children() if module is model.get_decoder()))
    parts = tuple(f"{model.base_model_prefix}.{child}." for child, _ in wrapper.named_children())
    scales = [key for key in report["unexpected_keys"] if "scale" in key]
    misfits = [*scales, *report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if misfit := min((key for key in misfits if key.startswith(parts)), default=None):
        raise PawlError(f"the vision tower of {name!r} is quantised or incomplete (see {misfit})")
    return wrapper.eval().requires_grad_(False)


def read_quantisation(name: str, config: Any) -> dict[str, Any] | None:
    """The part of `config` that describes it, if any. Raises QuantisedError for a method that cannot be undone here."""
    holder = config if getattr(config, "quantization_config", None) else config.get_text_config()
    quantisation: dict[str, Any] | None = getattr(holder, "quantization_config", None)
    if not quantisation:
        return None
    method = quantisation.get("quant_method", "an unnamed method")
    problem = f"{name!r} is quantised with {method}"
    if method not in _DEQUANTISABLE:
        raise QuantisedError(f"{problem}, which Pawl cannot dequantise")
    if (package := _DEQUANTISABLE[method]) and not find_spec(package.replace("-", "_")):
        raise QuantisedError(f"{problem}, which Pawl can dequantise only after `pip install {package}`")
    return quantisation


def _from_pretrained(name: str, config: Any, dtype: torch.dtype, **options: bool) -> Any:
    """The model, and a report of the weights that did not fit it."""
    # On a GPU, transformers would otherwise download kernels from the Hub and run them, or fail where it is offline.
    return model_class(config).from_pretrained(
        name, config=config, dtype=dtype, use_kernels=False, output_loading_info=True, **options
    )


def _dequantised(name: str, config: Any, quantisation: dict[str, Any], dtype: torch.dtype) -> Any:
    method = quantisation["quant_method"]
    problem = f"{name!r} is quantised with {method}"
    if method != "bitsandbytes":
        quantisation["dequantize"] = True
    try:
        model, report = _from_pretrained(name, config, dtype)
        if method == "bitsandbytes":
            model = model.dequantize()
    except torch.OutOfMemoryError:
        raise
    except (ImportError, RuntimeError, TypeError, ValueError) as error:
        raise QuantisedError(f"{problem}, and dequantising it failed ({first_line(error)})") from error
    # A method has variants. transformers only warns of one that it does not know, and loads its weights unscaled.
    unread = [key for key in report["unexpected_keys"] if "weight_scale" in key]
    if misfits := sorted([*unread, *report["missing_keys"]]):
        raise QuantisedError(f"{problem}, in a layout that transformers does not read (see {misfits[0]})")
    for weight in model.parameters():
        # Some methods give bf16, whatever was asked for.
        if weight.dtype not in (dtype, torch.float32):
            weight.data = weight.data.to(dtype)
    return model


def _without_towers(model: Any) -> Any:
    if model.config.get_text_config() is not model.config:
        decoder, wrapper = model.get_decoder(), model.base_model
        for name, child in list(wrapper.named_children()):
            if isinstance(child, PreTrainedModel) and decoder not in child.modules():
                setattr(wrapper, name, None)
    return model
