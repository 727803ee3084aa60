"""What the embedded engine and the learner must both know of a transformers model. Needs the extra `learn`."""

from _pawl_core.modeling.attention import CausalAttention, Scoring, with_spans_unmasked
from _pawl_core.modeling.checkpoint import (
    QuantisedError,
    has_vision_tower,
    loading,
    model_class,
    read_config,
    read_model,
    read_quantisation,
    read_skeleton,
    without_load_report,
)
from _pawl_core.modeling.image_processor import ImageProcessor, OtherTokensError, VisionFamily
from _pawl_core.modeling.image_tokens import grid_positions, has_images, image_spans
from _pawl_core.modeling.layers import (
    adaptable_layers,
    has_causal_attention,
    recurrent_mixers,
    text_adapter_weights,
    text_blocks,
    use_attention,
)
from _pawl_core.modeling.vision_tower import VisionTower

__all__ = [
    "CausalAttention",
    "ImageProcessor",
    "OtherTokensError",
    "QuantisedError",
    "Scoring",
    "VisionFamily",
    "VisionTower",
    "adaptable_layers",
    "grid_positions",
    "has_causal_attention",
    "has_images",
    "has_vision_tower",
    "image_spans",
    "loading",
    "model_class",
    "read_config",
    "read_model",
    "read_quantisation",
    "read_skeleton",
    "recurrent_mixers",
    "text_adapter_weights",
    "text_blocks",
    "use_attention",
    "with_spans_unmasked",
    "without_load_report",
]
