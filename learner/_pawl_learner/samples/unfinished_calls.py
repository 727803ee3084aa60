"""What a call teaches that ends before it has given a required argument: to go on at that point.

The loss keeps replies valid only along those that were sampled. A model that has moved to other wording can end its
calls early after that wording, and the broken calls are then the only ones that show where.
"""

from collections.abc import Iterator

from _pawl_core import Step
from _pawl_core.chat import ArgumentSchema, value_at
from _pawl_core.formats import Edit, WrittenCall
from _pawl_learner.model.vocabulary import Vocabulary
from _pawl_learner.samples.token_roles import argument_schema, thought_length
from _pawl_learner.samples.token_text import TokenText
from _pawl_learner.types import Completion


def going_on(step: Step, vocabulary: Vocabulary) -> list[Completion]:
    """The reply up to its first early end, if it has one, and then a token that goes on. Only that one is trained."""
    if not step.tool_calls or vocabulary.format.unreadable:
        return []
    thought = thought_length(step, vocabulary)
    tokens = step.token_ids[thought:]
    text = TokenText(tokens, vocabulary)
    calls = vocabulary.format.read(text.text, step.schemas).calls
    edits = (edit for call in calls for edit in _additions(call, argument_schema(step.schemas.get(call.name, {}))))
    if (fork := min(filter(None, map(text.fork, edits)), default=None)) is None:
        return []
    position, token = fork
    prompt, follows_tool = step.prompt_token_ids + step.token_ids[:thought], step.messages[-1]["role"] == "tool"
    return [Completion(prompt, [*tokens[:position], token], form=[position], calls=1, follows_tool=follows_tool)]


def _additions(call: WrittenCall, schema: ArgumentSchema) -> Iterator[Edit]:
    for path, key in schema.missing(call.arguments):
        if path in call.spans:
            yield call.adding_after(path, next(reversed(value_at(call.arguments, path)), None), key)
