from random import Random

import pytest
import torch

from _pawl_core.models import load_model
from _pawl_learner.model import policy as _policy
from _pawl_learner.model.packing import build_tree, packed_size, packs
from _pawl_learner.model.policy import Policy
from _pawl_learner.types import Completion, Example
from tests.support import tiny


def random_replies(rng, count):
    def tokens(longest):
        return [rng.randrange(3) for _ in range(rng.randint(1, longest))]

    return [Completion([5] * rng.choice([0, 20]) + tokens(4), tokens(4)) for _ in range(count)]


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_holds_each_distinct_prefix_once(seed):
    replies = random_replies(Random(seed), 12)
    sequences = [reply.sequence for reply in replies]
    tree = build_tree(sequences)
    prefixes = {tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))}
    assert len(tree.tokens) == len(prefixes) == packed_size([Example((), replies, 1)])
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert [(tree.positions[at], tree.tokens[at]) for at in path] == list(enumerate(sequence))


def test_packs_keep_to_their_budget_but_still_share_a_long_prompt():
    def sizes(prompt):
        samples = [Example((), [Completion([0] * prompt, [number] * 10)], 1) for number in range(1, 13)]
        return [packed_size(pack) for pack in packs(samples, 100)]

    assert sizes(20) == [100, 60]
    assert sizes(500) == [560, 560]


@pytest.mark.parametrize("pack_tokens", [1024, 8], ids=["kept", "recomputed"])
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_r5_the_packed_gradient_equals_the_unpacked_one(kind, pack_tokens, tiny_models, monkeypatch):
    monkeypatch.setattr(_policy, "KEPT_TOKENS", pack_tokens)
    policy = Policy(*load_model(str(tiny_models(kind)), "cpu"), rank=4, depth=1)
    weights = list(policy.weights.values())
    for weight in weights:
        torch.nn.init.normal_(weight, std=0.1)
    replies = random_replies(Random(0), 10)
    # A later step that extends an earlier one, one that does not, and a sample that is there twice.
    replies += [Completion([*replies[0].sequence, 7], [1, 2]), Completion([*replies[0].prompt, 7], [1, 2]), replies[1]]
    targets = torch.tensor([token for reply in replies for token in reply.tokens])

    def gradient(logits):
        parts = torch.autograd.grad(torch.nn.functional.cross_entropy(logits, targets), weights)
        return torch.cat([part.flatten() for part in parts])

    packed = gradient(policy.logits(replies))
    policy.model.eval().set_attn_implementation("eager")
    rows = [policy.model(torch.tensor([reply.sequence])).logits[0, len(reply.prompt) - 1 : -1] for reply in replies]
    unpacked = gradient(torch.cat(rows))
    assert unpacked.abs().max() > 0.01
    torch.testing.assert_close(packed, unpacked, atol=1e-5, rtol=1e-3)


def test_the_backward_pass_stops_below_the_adapter(tiny_model):
    policy = Policy(*load_model(str(tiny_model), "cpu"), rank=4, depth=0.5)
    needs_gradient = []
    for layer in policy.model.get_decoder().layers:
        layer.register_forward_hook(lambda _, __, output: needs_gradient.append(output.requires_grad))
    policy.logits([Completion([1, 2], [3])])
    assert needs_gradient == [False, True]
