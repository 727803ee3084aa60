"""Whether a step thinks, what it thought, and what to allow for a thought when it is scored or sampled again."""

from dataclasses import dataclass, replace

from _pawl_core import Json, Step
from _pawl_core.chat import render_prompt, template_options
from _pawl_core.formats import estimated_thought_tokens, room_for_thought
from _pawl_learner.model.vocabulary import Vocabulary
from _pawl_learner.samples.token_roles import thought_length
from _pawl_learner.types import UnlearnableError

# It favours no reply over another.
_NEUTRAL_THOUGHT = "I will do as I am asked, and reply at once."


@dataclass(frozen=True)
class SampledThought:
    # Without its markup. It is empty if the step did not think.
    text: str = ""
    # With its markup.
    tokens: tuple[int, ...] = ()
    is_finished: bool = True

    @property
    def length(self) -> int:
        return len(self.tokens) if self.text else 0


def thought_of(step: Step, vocabulary: Vocabulary) -> SampledThought:
    """The step must have been sampled by this model."""
    if vocabulary.format.thought is None:
        return SampledThought()
    try:
        tokens, is_finished = step.token_ids[: thought_length(step, vocabulary)], True
    except UnlearnableError:
        tokens, is_finished = step.token_ids, False
    is_open = vocabulary.opens_thought(step.prompt_token_ids)
    text = vocabulary.format.read(vocabulary.decode(tokens), None, in_thought=is_open).thought
    return SampledThought(text, tuple(tokens), is_finished)


def will_think(prompt: list[int], sampling: Json, vocabulary: Vocabulary) -> bool:
    """Whether the reply to a prompt that was rendered under these settings should begin with a thought."""
    if vocabulary.format.thought is None or vocabulary.closes_thought(prompt):
        return False
    return vocabulary.opens_thought(prompt) or vocabulary.format.thinks_under(template_options(sampling))


def thought_budget(logged: Step, vocabulary: Vocabulary) -> int:
    """The tokens to allow for a thought when a logged step is sampled again under its settings, or 0 if none is due."""
    if not vocabulary.format.thinks_under(template_options(logged.sampling)):
        return 0
    return room_for_thought(estimated_thought_tokens(logged))


def neutral_thought(prompt: list[int], sampling: Json, vocabulary: Vocabulary) -> list[int]:
    """A short fixed thought, after which a reply can be scored without sampling. Empty where none is due."""
    if not will_think(prompt, sampling, vocabulary):
        return []
    is_open = vocabulary.opens_thought(prompt)
    return vocabulary.encode(vocabulary.format.write_thought(_NEUTRAL_THOUGHT, is_open=is_open))


def prompt_for_first_word(messages: list[Json], sampling: Json, vocabulary: Vocabulary) -> list[int]:
    """A prompt whose next token is the first of the answer, even for a model that thinks or has channels."""
    prompt = render_prompt(vocabulary.tokenizer, messages, [], template_options(sampling))
    return prompt + neutral_thought(prompt, sampling, vocabulary) + vocabulary.encode(vocabulary.format.answer_open)


def after_thought(step: Step, thought: list[int]) -> Step:
    return replace(step, token_ids=thought + step.token_ids)
