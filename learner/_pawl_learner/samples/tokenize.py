"""Makes tokens for text that this model did not sample, or did under another prompt."""

from dataclasses import replace

from jinja2 import TemplateError

from _pawl_core import Json, Step, transcript
from _pawl_core.chat import render_prompt
from _pawl_learner.model.vocabulary import Vocabulary
from _pawl_learner.types import UnlearnableError


def imported(step: Step, base_model: str, vocabulary: Vocabulary) -> Step:
    """Tokenizes another model's reply, or a person's. It has no logprobs, so it can get no importance weight."""
    # White space at the start could merge with the prompt's last token.
    (reply,) = transcript(step.content.strip(), step.tool_calls, [])
    if step.reasoning:
        reply["reasoning_content"] = step.reasoning
    step = tokenized_without_lessons(step, vocabulary)
    prompt, whole = step.prompt_token_ids, _rendered([*step.messages, reply], step, vocabulary, for_reply=False)
    tokens = whole[len(prompt) :]
    end = next((at for at, token in enumerate(tokens) if token in vocabulary.stops), None)
    if whole[: len(prompt)] != prompt or end is None:
        raise UnlearnableError("the base model's chat template does not render its reply as one to its prompt")
    tokens = tokens[: end if step.finish_reason == "length" else end + 1]
    return replace(step, base_model=base_model, origin="imported", token_ids=tokens, logprobs=[])


def tokenized_without_lessons(step: Step, vocabulary: Vocabulary) -> Step:
    """Renders the step's prompt again without any lessons, so that the weights learn to do without them."""
    messages = step.own_messages
    return replace(step, messages=messages, lessons=[], prompt_token_ids=_rendered(messages, step, vocabulary))


def _rendered(messages: list[Json], step: Step, vocabulary: Vocabulary, *, for_reply: bool = True) -> list[int]:
    try:
        return render_prompt(vocabulary.tokenizer, messages, step.tools, for_reply=for_reply)
    except (TemplateError, TypeError, ValueError) as error:
        raise UnlearnableError(f"the base model's chat template refused it ({type(error).__name__})") from error
