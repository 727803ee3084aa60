"""Byte-level tokenizers with real chat templates, for tests that need no model."""

from dataclasses import replace
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from _pawl_core.formats import format_of
from tests.support.families import _ADDED, _SPECIAL, FAMILIES

# Families that no line of Pawl was written for.
OTHERS = ["deepseekv4_1_flash", "glm5_3", "laguna", "lfm2_2_5_v3", "nemotron_3_nano", "olmo3_instruct", "qwen3_8"]


def tokenizer_with(template):
    alphabet = {each: number for number, each in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(alphabet, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


@cache
def tokenizer_of(name, *, has_tags=False):
    """Takes a family or one of TRL's templates. With `has_tags`, the tags are special tokens and not text."""
    family = FAMILIES.get(name) or replace(FAMILIES["qwen3"], source=name)
    tokenizer = tokenizer_with(family.template)
    if has_tags:
        written = tokenizer.chat_template + family.call + family.thought
        tokenizer.add_tokens(sorted({*_SPECIAL.findall(written), *_ADDED.findall(written)}), special_tokens=True)
    return tokenizer


def format_named(name):
    return format_of(tokenizer_of(name))
