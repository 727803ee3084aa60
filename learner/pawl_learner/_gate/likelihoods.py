"""What the gate measures by forward passes alone, on whichever weights the policy holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from pawl_core._templates import render
from pawl_learner._batching import in_packs
from pawl_learner._gate.questions import QUESTIONS
from pawl_learner._loss import Scores, valid_deviation
from pawl_learner._policy import Policy
from pawl_learner._samples import Reply, Sample
from pawl_learner._scoring import replies_of, score


@dataclass(frozen=True)
class Leaning:
    """Towards a logged turn."""

    # The chances of making its choices, and of making other valid ones. What is left goes to broken replies.
    same: float
    other: float
    # The geometric mean of its words' chances, where it made no listed choice.
    wording: float

    def agreement(self, approval: float, usual_approval: float) -> float:
        """Wording counts from the usual approval, or becoming surer of everything would pass for agreeing."""
        return approval * self.same + (1 - approval) * self.other + (approval - usual_approval) * self.wording


@torch.no_grad()
def leanings(policy: Policy, turns: Sequence[Sample]) -> list[Leaning]:
    def of_pack(pack: list[Sample]) -> list[Leaning]:
        scores = score(pack, policy.logits(replies_of(pack)).log_softmax(-1), policy.vocabulary)
        return [_leaning(turn, each) for turn, each in zip(pack, scores, strict=True)]

    return [each for pack in in_packs(policy, list(map(_as_far_as_needed, turns)), of_pack) for each in pack]


@torch.no_grad()
def right_answers(policy: Policy) -> list[float]:
    """For each general question: the chance that the reply begins with its answer."""
    tokenizer, samples = policy.tokenizer, []
    for question, answer in QUESTIONS:
        prompt = render(tokenizer, [{"role": "user", "content": f"{question} Reply with one word."}], [])
        starts = {tokenizer.encode(word, add_special_tokens=False)[0] for word in (answer.lower(), answer.title())}
        samples.append(Sample((), [Reply(prompt, [0], choices={0: tuple(starts)})], approval=1))

    def of_pack(pack: list[Sample]) -> list[float]:
        rows = zip(policy.logits(replies_of(pack)).softmax(-1), replies_of(pack), strict=True)
        return [chances[list(reply.choices[0])].sum().item() for chances, reply in rows]

    return [each for pack in in_packs(policy, samples, of_pack) for each in pack]


def _leaning(turn: Sample, scores: Scores) -> Leaning:
    wording = scores.wording.mean().exp().item() if len(scores.wording) and not turn.has_choices else 0
    if not len(scores.chosen):
        return Leaning(0, 0, wording)
    return Leaning(scores.chosen.sum().exp().item(), valid_deviation(scores)[0].exp().item(), wording)


def _as_far_as_needed(turn: Sample) -> Sample:
    """Where a turn made listed choices, its closing text is not looked at."""
    return replace(turn, replies=turn.replies[:-1]) if turn.has_choices and not turn.replies[-1].calls else turn
