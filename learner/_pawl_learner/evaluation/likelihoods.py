"""The gate's measurements that need only forward passes, with whichever weights the policy has loaded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random

from torch import Tensor

from _pawl_core import Lesson
from _pawl_core.chat import render_prompt
from _pawl_learner.model.microbatches import per_completion
from _pawl_learner.model.policy import Policy
from _pawl_learner.objectives.decisions import decisions_in
from _pawl_learner.objectives.thumbs import MAX_ENTROPY
from _pawl_learner.samples.builder import TurnReader
from _pawl_learner.samples.general_prompts import QUESTIONS
from _pawl_learner.samples.select import read_all
from _pawl_learner.types import Completion, Example
from _pawl_store import AgentState, Store

# Without the lesson in its prompt, a version must give this probability to the right choices, and to the average word.
SURE = 0.8
_TRIED_PER_RUN = 64


@dataclass(frozen=True)
class Logprobs:
    """Log-probabilities of sampling a turn's logged tokens (`same`), and those or valid alternatives (`valid`)."""

    same: float = 0.0
    valid: float = 0.0


@dataclass(frozen=True)
class RatingLikelihood:
    """How likely one version finds a logged turn."""

    choices: Logprobs  # including the form tokens
    wording: Logprobs
    words: int

    def expected_approval(self, approval: float, usual: float, scale: float) -> float:
        """Counts this very turn at its rating, any other valid turn at the usual rating, and a broken one at zero."""
        same = math.exp(self.choices.same + scale * self.wording.same)
        valid = math.exp(self.choices.valid + scale * self.wording.valid)
        return same * approval + (valid - same) * usual


def gain(candidate: RatingLikelihood, live: RatingLikelihood, approval: float, usual: float) -> float:
    """Returns the candidate's gain in expected approval. Long wording is scaled as in the loss, alike for both."""
    surprise = -(candidate.wording.same + live.wording.same) / 2
    scale = MAX_ENTROPY / max(surprise, MAX_ENTROPY)
    return candidate.expected_approval(approval, usual, scale) - live.expected_approval(approval, usual, scale)


def rating_likelihoods(policy: Policy, turns: Sequence[Example]) -> list[RatingLikelihood]:
    def of_step(step: Completion, logits: Tensor) -> list[float]:
        """`logits` is [sampled tokens, vocabulary]."""
        each = decisions_in(step, logits, policy.vocabulary)
        choices = each.form.sum() + each.choices[:, 0].sum(), each.log_valid_form
        return [*map(float, (*choices, each.wording[:, 0].sum(), each.wording.logsumexp(1).sum())), len(each.wording)]

    def of_turn(steps: list[list[float]]) -> RatingLikelihood:
        same, valid, same_words, valid_words, words = map(sum, zip(*steps, strict=True))
        return RatingLikelihood(Logprobs(same, valid), Logprobs(same_words, valid_words), int(words))

    judged = list(map(_steps_to_judge, turns))
    measured = iter(per_completion(policy, [step for steps in judged for step in steps], of_step))
    return [of_turn(list(islice(measured, len(steps)))) for steps in judged]


def right_answers(policy: Policy) -> list[float]:
    """Returns, for each general question, the probability that the reply begins with the right answer."""
    tokenizer, completions = policy.tokenizer, []
    for question, answer in QUESTIONS:
        prompt = render_prompt(tokenizer, [{"role": "user", "content": f"{question} Reply with one word."}], [])
        starts = {tokenizer.encode(word, add_special_tokens=False)[0] for word in (answer.lower(), answer.title())}
        completions.append(Completion(prompt, [0], choices={0: tuple(starts)}))
    return per_completion(policy, completions, lambda each, rows: rows[0].softmax(0)[[*each.choices[0]]].sum().item())


def _steps_to_judge(turn: Example) -> list[Completion]:
    """Returns the turn's steps, without its closing text if it made listed choices."""
    return turn.completions[:-1] if turn.has_choices and not turn.completions[-1].calls else turn.completions


def mastered(policy: Policy, store: Store, state: AgentState, reader: TurnReader) -> list[Lesson]:
    """Returns the lessons that the policy's weights have learned. Those that the operator wrote never retire."""
    inherited = store.lineage.ancestors(state.name, state.head)
    needed = [each for each in store.lessons.of(state.name) if not each.edited and each.learned_by not in inherited]
    tried = Random(state.versions_made).sample(needed, min(len(needed), _TRIED_PER_RUN))
    rated = read_all(reader, {each.interaction for each in tried if each.interaction}, {})
    targets = {each.id: each.examples[0] for each in rated if each.examples[0].approval > 0.5}
    likelihoods = rating_likelihoods(policy, list(targets.values()))
    sure = {interaction for interaction, each in zip(targets, likelihoods, strict=True) if _is_sure(each)}
    return [each for each in tried if each.interaction in sure]


def _is_sure(likelihood: RatingLikelihood) -> bool:
    return math.exp(min(likelihood.choices.same, likelihood.wording.same / max(likelihood.words, 1))) >= SURE
