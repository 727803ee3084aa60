"""Exports suit the base model's template, as TRL applies it."""

from inspect import signature

import datasets
import pytest
from msgspec.structs import replace
from trl import apply_chat_template

from _pawl_dataio.exporting.model import RESERVED_OPTIONS
from tests.dataio.conftest import ROUTE, chat, routed
from tests.dataio.test_export import logged, summary
from tests.support.families import FAMILIES
from tests.support.tokenizers import format_named, tokenizer_of


@pytest.mark.parametrize("name", ["qwen3.5", "gpt-oss", "glm4.7", pytest.param("smollm3", marks=pytest.mark.slow)])
def test_the_template_renders_an_exported_thought(site, name):
    site.store.model_formats.publish(format_named(name))
    logged(site, "a", step={"reasoning": "Ask ann@example.com first."})
    (row,) = site.exported("sft")
    text = apply_chat_template(row, tokenizer_of(name))["completion"]
    assert FAMILIES[name].says("Yes.", "Ask [private] first.").removesuffix(FAMILIES[name].stops[0]) in text


def test_datasets_keeps_each_rows_own_arguments(site):
    site.store.model_formats.publish(format_named("qwen3-instruct"))
    site.import_([chat(f"Hi {number}", rating="up") for number in range(20)])
    logged(site, "z", sampling={"chat_template_kwargs": {"to": "ann@example.com", "chat_template": "{{ 1 }}"}})
    data = datasets.Dataset.from_json(str(site.export("sft")), cache_dir=str(site.folder / "cache"), chunksize=2000)
    assert list(data["chat_template_kwargs"])[-2:] == [{}, {"to": "[private]"}]
    assert signature(tokenizer_of("qwen3").apply_chat_template).parameters.keys() - RESERVED_OPTIONS == {"kwargs"}


def test_a_row_has_what_the_learner_would_take_of_a_correction(site):
    llama = format_named("llama3")
    site.store.model_formats.publish(replace(llama, control_tokens=(*llama.control_tokens, "<code>", "</code>")))
    calls = {"tool_calls": routed("fraud")["tool_calls"] + routed("cards")["tool_calls"]}
    for name, correction in {"a": calls, "b": "a <|eot_id|> b", "c": "Run <code>ls</code>."}.items():
        logged(site, name, step={"tools": [ROUTE]}, feedback={"rating": "down", "correction": correction})
    rows = site.exported("sft")
    assert [summary(row, "completion") for row in rows] == ["fraud", "Run <code>ls</code>."]
    assert len(rows[0]["completion"][0]["tool_calls"]) == 1
