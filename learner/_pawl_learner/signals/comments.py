"""Has the base model try a step again, with a comment as its hint. No tool is run.

The base model is used because a trained version has learned to attend to the request alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from os.path import commonprefix

import torch
from torch import Tensor

from _pawl_core import Json, Step
from _pawl_core.chat import Correction, same_output, template_settings, variations
from _pawl_learner.model.microbatches import per_completion
from _pawl_learner.model.policy import Policy
from _pawl_learner.model.vocabulary import Vocabulary
from _pawl_learner.objectives.likelihood import token_logprobs
from _pawl_learner.samples.generate import GenerationRequest
from _pawl_learner.samples.hints import with_note
from _pawl_learner.samples.thinking import neutral_thought, thought_budget
from _pawl_learner.samples.token_roles import read_step
from _pawl_learner.samples.tokenize import reply_tokens, tokenized_without_lessons
from _pawl_learner.signals.backing import arguments_named, is_backed
from _pawl_learner.types import Completion, UnlearnableError

_HINT = "\n\nA reviewer said this about an earlier answer. Follow it: "
_HINT_CHARACTERS = 2000
_MAX_VARIATIONS = 128
_MAX_CALLING_STEPS = 3
# A retry counts only if the comment raises its log odds this much more than `_BLANK_COMMENT` does. Any complaint at all
# shifts the model, and so does an argument's name, so the blank names the arguments that the comment does.
MIN_LIFT = 1.5
_BLANK_COMMENT = "That was wrong"
# One of several candidates also needs this share of their probability and the original's, under the hint.
_MIN_CHANCE = 0.1


@dataclass
class CommentedStep:
    comment: str
    # The steps that have yet to be retried, by number.
    steps: dict[int, Step]
    # When they were served.
    served: float | None = None
    correction: Correction | None = None


def open_case(comment: str, steps: dict[int, Step], served: float | None = None) -> CommentedStep:
    """Picks the steps to retry. Text after a listed choice is not one, since a rewrite might misreport the call."""
    calling = [number for number, step in steps.items() if step.tool_calls][:_MAX_CALLING_STEPS]
    chose = any(any(variations(steps[number])) for number in calling)
    numbers = dict.fromkeys(calling if chose else [*calling, max(steps)])
    plain = {number: replace(steps[number], messages=steps[number].own_messages, lessons=[]) for number in numbers}
    return CommentedStep(comment[:_HINT_CHARACTERS], plain, served)


def retry(
    policy: Policy, cases: Sequence[CommentedStep], generate: Callable[[list[GenerationRequest]], Sequence[Step | None]]
) -> None:
    """Gives each case a correction, at the first of its steps that the hint changes."""
    while waiting := [case for case in cases if case.steps and not case.correction]:
        unresolved = []
        for case in waiting:
            step = case.steps.pop(number := min(case.steps))
            others = islice(variations(step), _MAX_VARIATIONS)
            listed = [Correction(number, step.content, [each.call]) for each in others]
            if any(is_backed(each, step, case.comment) for each in listed):
                case.correction = _supported_correction(policy, step, case, listed)
            if not case.correction:
                unresolved.append((case, number, step, listed))
        answers = generate([_question(step, case.comment, policy.vocabulary) for case, _, step, _ in unresolved])
        for (case, number, step, listed), answer in zip(unresolved, answers, strict=True):
            tried = [step, *(each.applied_to(step) for each in listed)]
            if answer and _is_usable(policy, answer, step) and not any(same_output(answer, each) for each in tried):
                again = Correction(number, answer.content, answer.tool_calls)
                if is_backed(again, step, case.comment):
                    case.correction = _supported_correction(policy, step, case, [again])


def best_supported(hinted: Tensor, plain: Tensor) -> int | None:
    """Returns the index of the candidate that the hint supports, if any.

    Both tensors are [1 + candidates] logprobs, the original's first: under the comment, and under the blank one.
    """
    # A hint often names the mistake too, and so raises the original. With several candidates, it is left out.
    among = slice(1 if len(hinted) > 2 else 0, None)
    best = int((2 * hinted - plain)[1:].argmax()) + 1

    def log_odds(logprobs: Tensor) -> float:
        return float(logprobs[best] - logprobs.index_fill(0, torch.tensor(best), -torch.inf)[among].logsumexp(0))

    is_supported = log_odds(hinted) - log_odds(plain) > MIN_LIFT
    return best - 1 if is_supported and (len(hinted) == 2 or hinted.softmax(0)[best] > _MIN_CHANCE) else None


def _supported_correction(
    policy: Policy, step: Step, case: CommentedStep, candidates: list[Correction]
) -> Correction | None:
    """Scores the replies after a neutral thought, if any is due. The logged one would settle it for the original."""
    vocabulary, named = policy.vocabulary, arguments_named(step, case.comment)
    blank = f"{_BLANK_COMMENT}: {', '.join(named)}." if named else f"{_BLANK_COMMENT}."
    try:
        completions = [step, *(each.applied_to(step) for each in candidates)]
        endings = [reply_tokens(each, vocabulary) for each in completions]
        hinted = [replace(step, messages=_hinted(step.messages, each)) for each in (case.comment, blank)]
        prompts = [tokenized_without_lessons(each, vocabulary, case.served).prompt_token_ids for each in hinted]
    except UnlearnableError:
        return None
    prompts = [each + neutral_thought(each, step.sampling, vocabulary) for each in prompts]
    best = best_supported(*(_logprobs(policy, prompt, endings) for prompt in prompts))
    return candidates[best] if best is not None and is_backed(candidates[best], step, case.comment) else None


def _logprobs(policy: Policy, prompt: list[int], completions: list[list[int]]) -> Tensor:
    """Returns the base model's [completions] logprobs, without the tokens that they all begin with."""
    shared = min(len(commonprefix(completions)), min(map(len, completions)) - 1)
    endings = [Completion(prompt + each[:shared], each[shared:]) for each in completions]
    with policy.as_base():
        return torch.tensor(per_completion(policy, endings, lambda each, rows: token_logprobs(each, rows).sum().item()))


def _question(step: Step, comment: str, vocabulary: Vocabulary) -> GenerationRequest:
    kept = {name: step.sampling[name] for name in ("tool_choice", "response_format") if name in step.sampling}
    # This leaves room for a longer reply than the original, at about two characters to a token.
    max_tokens = min(len(step.content + str(step.tool_calls)) // 2 + 96, 1024)
    sampling = kept | template_settings(step.sampling) | {"temperature": 0, "max_tokens": max_tokens}
    return GenerationRequest(_hinted(step.messages, comment), step.tools, sampling, thought_budget(step, vocabulary))


def _is_usable(policy: Policy, answer: Step, original: Step) -> bool:
    """Returns whether a retry is well formed and finished, and still calls a tool if the original did."""
    try:
        read_step(answer, policy.vocabulary)
    except UnlearnableError:
        return False
    return answer.finish_reason != "length" and bool(answer.tool_calls or not original.tool_calls)


def _hinted(messages: list[Json], comment: str) -> list[Json]:
    return with_note(messages, _HINT + comment)
