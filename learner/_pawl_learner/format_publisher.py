"""Reads the base model's format, without its weights, and puts it in the store for the gateways."""

import logging

from msgspec.structs import replace
from transformers import GenerationConfig

from _pawl_core import Json, first_line
from _pawl_core.config import EngineConfig
from _pawl_core.formats import format_of
from _pawl_core.models import load_tokenizer
from _pawl_store import Store

log = logging.getLogger(__name__)

# The settings that vLLM takes from a generation config, each with the range that both engines accept.
_SAMPLING_RANGES = {
    "temperature": (0, 2),
    "top_p": (1e-6, 1),
    "top_k": (1, 2**31),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}


def publish_format(engine: EngineConfig, store: Store) -> bool:
    """Returns whether it could be read. If not, the store says why."""
    try:
        found = replace(format_of(load_tokenizer(engine.source)), sampling=_recommended_sampling(engine.source))
    except Exception as error:  # noqa: BLE001  A tokenizer may raise anything, and the model is served all the same.
        log.warning("the model's format is not known: %s", problem := first_line(error))
        store.model_formats.set_problem(problem)
        return False
    store.model_formats.publish(found)
    return True


def _recommended_sampling(source: str) -> Json:
    try:
        given = GenerationConfig.from_pretrained(source).to_diff_dict()
    except OSError:  # Not every model has a generation config.
        return {}
    return {
        name: value
        for name, (least, most) in _SAMPLING_RANGES.items()
        if isinstance(value := given.get(name), int | float) and least <= value <= most
    }
