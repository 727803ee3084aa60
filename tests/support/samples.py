"""Steps and samples as the learner would read them from the log."""

import math
from collections import Counter
from dataclasses import replace

import torch

from _pawl_core import Step
from _pawl_core.models import load_model
from _pawl_learner.model.policy import Policy
from _pawl_learner.objectives.choose import choose_objective
from _pawl_learner.objectives.likelihood import Likelihood, token_logprobs
from _pawl_learner.objectives.thumbs import Thumb
from _pawl_learner.rl.anchoring import Elimination
from _pawl_learner.rl.recipes import RECIPES, samples_of
from _pawl_learner.rl.trajectories import Trajectory
from _pawl_learner.samples.blame import with_blame
from _pawl_learner.samples.token_roles import read_step
from _pawl_learner.training.rehearsal import as_the_base_model
from _pawl_learner.types import Completion, Example, RatingQuality, Sample
from tests.support import tiny
from tests.support.scripted import call
from tests.support.wire import ROUTE, user

MESSAGES = [{"role": "system", "content": "Route every ticket."}, *user("My card is lost.")]


def taught(folder, replies, tools):
    return Policy(*load_model(str(tiny.teach(tiny.build_model(folder), replies, MESSAGES, tools)), "cpu"), 4, depth=1)


def read(policy, text, tools=(ROUTE,), tokens=None, messages=MESSAGES, comment=""):
    tokenizer, tools = policy.tokenizer, list(tools)
    step = Step("tiny", "base", "", {}, messages, tools)
    step.prompt_token_ids = tokenizer.apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, return_dict=False
    )
    step.token_ids = tokens or [*tokenizer.encode(text), tokenizer.eos_token_id]
    calls = policy.vocabulary.format.read(text, {}).calls
    step.tool_calls = [{"name": each.name, "arguments": each.arguments} for each in calls]
    return read_step(step, policy.vocabulary, comment=comment)


def routed(policy, desk, approval):
    return thumb(read(policy, call("route_ticket", desk=desk).raw), approval)


def thumb(completion, approval):
    return Sample([completion], Thumb(approval, noise=0.1))


def thumbs(*rated):
    """Takes pairs of a completion and an approval. Each thumb is shared out in the light of the others."""
    examples = with_blame([Example((), [completion], approval) for completion, approval in rated], [], noise=0.1)
    return [Sample(each.completions, choose_objective(each, RatingQuality(noise=0.1))) for each in examples]


def completions_of(samples):
    return [completion for sample in samples for completion in sample.completions]


def of_every_kind(policy):
    liked, disliked = routed(policy, "cards", 1), routed(policy, "fraud", 0)
    attempts = [Trajectory([Completion([5, 6, 7], [8, last])], [-9.0, -9.0], last, bool(last)) for last in (0, 1)]
    return [
        liked,
        disliked,
        replace(liked, objective=Likelihood()),
        Sample(disliked.completions, Elimination(0.1)),
        # Long enough that its activations are recomputed.
        *as_the_base_model(policy, [Completion([5, 6] * 700, [7, 8])]),
        *samples_of(RECIPES["grpo"], [attempts], Counter()),
    ]


@torch.no_grad()
def as_sampled(policy, reply):
    """With the logprobs that an engine would have logged."""
    return replace(reply, logprobs=token_logprobs(reply, policy.logits_of_each([reply])[0]).tolist())


def log_chance(policy, reply):
    """Of the whole reply."""
    return sum(as_sampled(policy, reply).logprobs)


def chance(policy, reply):
    return math.exp(log_chance(policy, reply))
