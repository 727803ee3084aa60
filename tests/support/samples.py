"""Steps and samples as the learner would read them from the log."""

import torch

from pawl_core import _hermes as hermes
from pawl_core._records import Step
from pawl_learner._reading import read_step
from pawl_learner._samples import Sample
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


@torch.no_grad()
def chance(policy, reply):
    """Of the whole reply."""
    return policy.logits([reply]).log_softmax(-1)[range(len(reply.tokens)), reply.tokens].sum().exp().item()
