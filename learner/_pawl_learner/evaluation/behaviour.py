"""Picks logged prompts for a version to answer again, and classifies its replies. No tool is run."""

from collections.abc import Sequence
from dataclasses import dataclass

from _pawl_control.release import Behaviour
from _pawl_core import Interaction, Step, conversation_steps, words_and_punctuation
from _pawl_core.chat import same_output
from _pawl_learner.model.vocabulary import Vocabulary
from _pawl_learner.samples.generate import GenerationRequest
from _pawl_learner.samples.thinking import thought_budget, thought_of
from _pawl_learner.samples.token_roles import read_step
from _pawl_learner.types import Example, UnlearnableError

# A turn's first step shows whether the job is begun, and its last whether the model knows to stop.
_FIRST_STEPS, _LAST_STEPS = 12, 4
_MAX_TOKENS = 512
# Text repeats itself if under half of its word 4-grams are distinct.
_NGRAM, _DISTINCT = 4, 0.5


@dataclass(frozen=True)
class Prompt:
    # The interaction and the step's number.
    key: tuple[str, int]
    logged: Step
    needs_a_call: bool
    # The step as it was liked or corrected. A reply after a logged thought says little of where a version's own
    # thought leads, so where the model thinks, its sampled calls are compared with this one's.
    wanted: Step | None = None

    def request(self, vocabulary: Vocabulary) -> GenerationRequest:
        step = self.logged
        sampling = step.sampling | {"temperature": 0, "max_tokens": self.max_tokens}
        return GenerationRequest(step.own_messages, step.tools, sampling, thought_budget(step, vocabulary))

    @property
    def max_tokens(self) -> int:
        """Enough tokens, after any thought, to show that a reply is far longer than the logged one."""
        # A teacher's reply has no token ids, and a thought is among them, so there it is three characters a token.
        estimate = len(self.logged.content + str(self.logged.tool_calls)) // 3
        tokens = estimate if self.logged.reasoning else len(self.logged.token_ids) or estimate
        return min(4 * tokens + 32, _MAX_TOKENS)


def prompts_from(rated: Sequence[tuple[Interaction, float]]) -> list[Prompt]:
    """Picks prompts from rated turns. A turn that began with a call needs one, unless it was disliked while
    plain answers are liked.
    """
    rated = [(each, approval) for each, approval in rated if each.steps]  # A tool's question has none.
    answers_are_liked = any(
        approval > 0.5 and not conversation_steps(each.steps)[0].tool_calls for each, approval in rated
    )
    first, last = [], []
    for each, approval in rated:
        steps = conversation_steps(each.steps)
        needs_a_call = bool(steps[0].tool_calls) and (approval > 0.5 or not answers_are_liked)
        first.append(Prompt((each.id, 0), steps[0], needs_a_call))
        if len(steps) > 1:
            last.append(Prompt((each.id, len(steps) - 1), steps[-1], needs_a_call=False))
    return first[:_FIRST_STEPS] + last[:_LAST_STEPS]


def behaviour_of(prompt: Prompt, step: Step, vocabulary: Vocabulary) -> Behaviour:
    cut_off, agrees = step.finish_reason == "length", same_output(step, prompt.wanted) if prompt.wanted else None
    if cut_off and not thought_of(step, vocabulary).is_finished:
        return Behaviour(broken=False, repeats=False, idle=False, words=None, ends_in_thought=True, agrees=agrees)
    words = words_and_punctuation(step.content)
    empty, broken = not (words or step.tool_calls), False
    try:
        read_step(step, vocabulary)
    except UnlearnableError:
        broken = not empty
    calls = [str(call["function"]) for call in step.tool_calls]
    ngrams = [tuple(words[at : at + _NGRAM]) for at in range(len(words) - _NGRAM + 1)]
    repeats = len(set(ngrams)) < _DISTINCT * len(ngrams) or len(set(calls)) < len(calls) or _repeats_last_calls(step)
    idle = empty or (prompt.needs_a_call and not step.tool_calls)
    return Behaviour(
        broken, repeats, idle, None if calls or broken or repeats or idle else len(words), cut_off, agrees=agrees
    )


def lengths_of_corrections(examples: Sequence[Example], vocabulary: Vocabulary) -> list[int]:
    """The words in each correction that makes no call."""
    answers = (each.completions[0] for each in examples if each.corrected and not each.completions[0].calls)
    texts = (vocabulary.tokenizer.decode(each.tokens, skip_special_tokens=True) for each in answers)
    return [len(words_and_punctuation(text)) for text in texts]


def _repeats_last_calls(step: Step) -> bool:
    """Whether the step repeats the calls whose results it has just been given."""
    earlier = next((message for message in reversed(step.messages) if message["role"] != "tool"), {})
    made = [call["function"] for call in earlier.get("tool_calls", [])]
    return bool(made) and made == [call["function"] for call in step.tool_calls]
