"""Makes tokens for text that this model did not sample, or did under another prompt."""

import json
from dataclasses import replace

import orjson
from jinja2 import TemplateError

from _pawl_core import Json, Step, loads_exact
from _pawl_core.chat import render_prompt, template_options
from _pawl_learner.model.vocabulary import Vocabulary
from _pawl_learner.types import UnlearnableError


def imported(step: Step, base_model: str, vocabulary: Vocabulary) -> Step:
    """Tokenizes another model's reply, or a person's. It has no logprobs, so it can get no importance weight."""
    step = tokenized_without_lessons(step, vocabulary)
    text = _written(step, vocabulary)
    if vocabulary.format.thought and ((is_open := vocabulary.opens_thought(step.prompt_token_ids)) or step.reasoning):
        text = vocabulary.format.write_thought(step.reasoning, is_open=is_open) + text
    tokens = vocabulary.encode(text)
    end = next((at for at, token in enumerate(tokens) if token in vocabulary.stops), None)
    if end is None:
        raise UnlearnableError("the base model's chat template does not end a reply with one of its stop tokens")
    tokens = tokens[: end if step.finish_reason == "length" else end + 1]
    return replace(step, base_model=base_model, origin="imported", token_ids=tokens, logprobs=[])


def _written(step: Step, vocabulary: Vocabulary) -> str:
    """The step's answer and calls, as the model would write them."""
    calls = [(each["function"]["name"], _arguments(each)) for each in step.tool_calls]
    if not vocabulary.specials.isdisjoint(vocabulary.encode(json.dumps([step.content, calls], ensure_ascii=False))):
        raise UnlearnableError("its text spells one of the base model's control tokens")
    try:
        return vocabulary.format.write(step.content.strip(), calls)
    except ValueError as error:
        raise UnlearnableError(f"its calls cannot be written for the base model: {error}") from None


def _arguments(call: Json) -> Json:
    try:
        if isinstance(arguments := loads_exact(call["function"]["arguments"] or "{}"), dict):
            return arguments
    except orjson.JSONDecodeError:
        pass
    raise UnlearnableError("a tool call was malformed or cut off")


def tokenized_without_lessons(step: Step, vocabulary: Vocabulary) -> Step:
    """Renders the step's prompt again without any lessons, so that the weights learn to do without them."""
    messages = step.own_messages
    try:
        prompt = render_prompt(vocabulary.tokenizer, messages, step.tools, template_options(step.sampling))
    except (TemplateError, TypeError, ValueError) as error:
        raise UnlearnableError(f"the base model's chat template refused it ({type(error).__name__})") from error
    return replace(step, messages=messages, lessons=[], prompt_token_ids=prompt)
