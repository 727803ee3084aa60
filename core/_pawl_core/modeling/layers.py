"""Finds the parts of a model that Pawl works on, whether or not a multimodal wrapper surrounds its text model."""

from typing import Any

from torch import Tensor, nn

# How PEFT begins the name of each weight that it saves.
_PEFT_PREFIX = "base_model.model."
_CAUSAL_LAYERS = {"full_attention", "sliding_attention"}
# Layers that mix tokens through a state, and layers that do not mix them.
_OTHER_LAYERS = {"linear_attention", "conv", "hybrid", "mlp", "moe"}


def text_blocks(model: Any) -> tuple[str, nn.ModuleList]:
    """The text model's stack of blocks, and its name."""
    lists = [each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList)]
    count = model.config.get_text_config().num_hidden_layers
    blocks = next((each for each in lists if len(each) == count), None) or max(lists, key=len)
    return next(name for name, module in model.named_modules() if module is blocks), blocks


def adaptable_layers(model: Any) -> dict[str, nn.Linear]:
    """The text model's linear layers that can take LoRA: not a recurrent mixer's, whose kernels read weights."""
    inside = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    return {
        f"{parent_name}.{name}".lstrip("."): layer
        for parent_name, parent in model.named_modules()
        for name, layer in parent.named_children()
        if type(layer) is nn.Linear and layer in inside and not hasattr(parent, "conv1d")
    }


def recurrent_mixers(model: Any) -> list[nn.Module]:
    """The modules that carry a state from token to token. Mamba's and the linear attentions all have a convolution."""
    modules = model.get_decoder().modules()
    return [each for each in modules if any(isinstance(child, nn.Conv1d) for child in each.children())]


def has_causal_attention(model: Any) -> bool:
    """Whether each attention layer, by the config, is one that `CausalAttention` can stand in for."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    return kinds <= _CAUSAL_LAYERS | _OTHER_LAYERS and not getattr(config, "attn_logit_softcapping", None)


def use_attention(model: Any, name: str) -> None:
    """Sets the text model's attention function. transformers would warn if it were set for a dropped tower too."""
    config = model.config
    parts = {key: part for key in config.sub_configs if (part := getattr(config, key)) is not None}
    text = [key for key, part in parts.items() if part.get_text_config() is config.get_text_config()]
    model.set_attn_implementation(dict.fromkeys(["", *text], name))


def text_adapter_weights(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A saved adapter's weights for the text model, under the names that `model` has for its layers.

    An adapter for a wrapper may have been trained on its text model alone, or may cover its towers too.
    """
    if model.config.get_text_config() is model.config:
        return weights
    blocks = f"{_PEFT_PREFIX}{text_blocks(model)[0]}."
    renamed = {name.replace(f"{_PEFT_PREFIX}model.layers.", blocks): weight for name, weight in weights.items()}
    parts = (model.get_decoder(), model.get_output_embeddings())
    text = tuple(f"{_PEFT_PREFIX}{name}." for name, module in model.named_modules() if module in parts)
    return {name: weight for name, weight in renamed.items() if name.startswith(text)}
