"""Carries a step over to another base model. Its token ids mean nothing there, but its messages do."""

from dataclasses import replace

from jinja2 import TemplateError

from pawl_core._records import Step, transcript
from pawl_core._templates import render
from pawl_learner._reading import Vocabulary
from pawl_learner._samples import UnlearnableError


def imported(step: Step, base_model: str, vocabulary: Vocabulary) -> Step:
    # White space at the start could merge with the prompt's last token.
    (reply,) = transcript(step.content.strip(), step.tool_calls, [])
    if step.reasoning:
        reply["reasoning_content"] = step.reasoning
    try:
        prompt = render(vocabulary.tokenizer, step.messages, step.tools)
        whole = render(vocabulary.tokenizer, [*step.messages, reply], step.tools, for_reply=False)
    except (TemplateError, TypeError, ValueError) as error:
        raise UnlearnableError(f"the new base model's chat template refused it ({type(error).__name__})") from error
    tokens = whole[len(prompt) :]
    end = next((at for at, token in enumerate(tokens) if token in vocabulary.stops), None)
    if whole[: len(prompt)] != prompt or end is None:
        raise UnlearnableError("the new base model's chat template does not render its reply as one to its prompt")
    tokens = tokens[: end if step.finish_reason == "length" else end + 1]
    return replace(
        step, base_model=base_model, origin="imported", prompt_token_ids=prompt, token_ids=tokens, logprobs=[]
    )
