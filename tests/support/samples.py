"""Steps and samples as the learner would read them from the log."""

import torch

from pawl_core import _hermes as hermes
from pawl_core._records import Step
from pawl_learner._reading import read_step
from pawl_learner._samples import Sample
from tests.support.scripted import call
from tests.support.wire import ROUTE, user


def read(policy, text, tools=(ROUTE,), ask="My card is lost.", tokens=None):
    tokenizer, tools = policy.tokenizer, list(tools)
    messages = [{"role": "system", "content": "Route every ticket."}, *user(ask)]
    step = Step("tiny", "base", "", {}, messages, tools)
    step.prompt_token_ids = tokenizer.apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, return_dict=False
    )
    step.token_ids = tokens or [*tokenizer.encode(text), tokenizer.eos_token_id]
    step.tool_calls = [parsed for body in hermes.BLOCK.findall(text) if (parsed := hermes.parse_call(body))]
    return read_step(step, policy.vocabulary)


def routed(policy, desk, approval, ask="My card is lost."):
    return Sample((ask,), [read(policy, call("route_ticket", desk=desk).raw, ask=ask)], approval)


@torch.no_grad()
def chance(policy, reply):
    """Of the whole reply."""
    return policy.logits([reply]).log_softmax(-1)[range(len(reply.tokens)), reply.tokens].sum().exp().item()
