"""Keeps general ability while training, by rehearsing the base model's own answers (DPH-RL)."""

from dataclasses import replace

from pawl_core._config import Config
from pawl_environments._arena import Arena
from pawl_learner._batching import filled_in
from pawl_learner._gate.asking import Question, ask_all
from pawl_learner._gate.questions import REHEARSED
from pawl_learner._policy import Policy
from pawl_learner._samples import Rehearsed, Reply, Sample
from pawl_learner._scoring import replies_of

_WEIGHT = 0.5
_MAX_TOKENS = 32
_TOP_TOKENS = 64


def base_answers(config: Config, arena: Arena, policy: Policy) -> list[Sample]:
    questions = [
        Question([{"role": "user", "content": text}], [], {"temperature": 1, "max_tokens": _MAX_TOKENS, "seed": seed})
        for seed, text in enumerate(REHEARSED)
    ]
    replies = [Reply(step.prompt_token_ids, step.token_ids) for step in ask_all(config, arena, None, questions)]
    sound = [reply for reply in replies if reply.prompt and reply.tokens and policy.vocabulary.knows(reply.sequence)]
    return with_teacher(policy, [Sample((), [reply], approval=1, weight=_WEIGHT) for reply in sound])


def with_teacher(policy: Policy, samples: list[Sample]) -> list[Sample]:
    """Holding only the sampled tokens' chances in place is too weak: every other answer still grows less sure."""

    def fill(pack: list[Sample]) -> list[Sample]:
        replies = replies_of(pack)
        by_reply = policy.logits(replies).log_softmax(-1).split([len(reply.tokens) for reply in replies])
        tops = (rows.topk(_TOP_TOKENS) for rows in by_reply)
        answers = (Rehearsed(top.indices.tolist(), top.values.tolist()) for top in tops)
        return [replace(sample, rehearsed=answer) for sample, answer in zip(pack, answers, strict=True)]

    with policy.as_base():
        return filled_in(policy, samples, lambda _: True, fill)
