"""Steps and samples as the learner would read them from the log."""

from collections import Counter
from dataclasses import replace

import torch

from pawl_core import _hermes as hermes
from pawl_core._records import Step
from pawl_learner._gate.rehearsal import with_teacher
from pawl_learner._practice.attempts import Attempt
from pawl_learner._practice.recipes import RECIPES, samples_of
from pawl_learner._reading import read_step
from pawl_learner._samples import Pair, Reply, Sample
from tests.support.scripted import call
from tests.support.wire import ROUTE, user

MESSAGES = [{"role": "system", "content": "Route every ticket."}, *user("My card is lost.")]


def read(policy, text, tools=(ROUTE,), tokens=None):
    tokenizer, tools = policy.tokenizer, list(tools)
    step = Step("tiny", "base", "", {}, MESSAGES, tools)
    step.prompt_token_ids = tokenizer.apply_chat_template(
        MESSAGES, tools=tools, add_generation_prompt=True, return_dict=False
    )
    step.token_ids = tokens or [*tokenizer.encode(text), tokenizer.eos_token_id]
    step.tool_calls = [parsed for body in hermes.BLOCK.findall(text) if (parsed := hermes.parse_call(body))]
    return read_step(step, policy.vocabulary)


def routed(policy, desk, approval):
    return Sample(("id",), [read(policy, call("route_ticket", desk=desk).raw)], approval)


def of_every_kind(policy):
    liked, disliked = routed(policy, "cards", 1), routed(policy, "fraud", 0)
    attempts = [Attempt([Reply([5, 6, 7], [8, last])], [-9.0, -9.0], last, bool(last)) for last in (0, 1)]
    return [
        liked,
        disliked,
        replace(liked, pair=Pair(disliked.replies[0], 0)),
        # Long enough that its activations are recomputed.
        *with_teacher(policy, [Sample((), [Reply([5, 6] * 400, [7, 8])], approval=1)]),
        *samples_of(RECIPES["grpo"], [attempts], Counter()),
    ]


@torch.no_grad()
def chance(policy, reply):
    """Of the whole reply."""
    return policy.logits([reply]).log_softmax(-1)[range(len(reply.tokens)), reply.tokens].sum().exp().item()
