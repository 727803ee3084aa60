from random import Random

import pytest
import torch

from _pawl_core.models import load_model
from _pawl_learner.model import policy as _policy
from _pawl_learner.model.microbatches import warm_up
from _pawl_learner.model.policy import Policy
from _pawl_learner.types import Completion, Example

# Of one token in the tiny model.
STATE_BYTES = 64 * 4


def policy_of(model, cached_tokens, depth=0.5):
    policy = Policy(*load_model(str(model), "cpu"), rank=4, depth=depth, pack_tokens=64)
    policy.cache_frozen_blocks(cached_tokens * STATE_BYTES)
    return policy


def tokens_through_the_frozen_block(policy):
    counts = []
    policy.model.get_decoder().layers[0].mlp.register_forward_hook(lambda _, __, out: counts.append(out.shape[1]))
    return counts


@pytest.mark.parametrize("kept_tokens", [1024, 8], ids=["kept", "recomputed"])
@pytest.mark.parametrize(
    ("kind", "cached_tokens"), [("llama", 10_000), ("llama", 64), ("gemma3", 10_000), ("qwen3_5", 10_000)]
)
def test_the_cache_changes_neither_logits_nor_gradients(tiny_models, kind, cached_tokens, kept_tokens, monkeypatch):
    tiny_model = tiny_models(kind)
    monkeypatch.setattr(_policy, "KEPT_TOKENS", kept_tokens)
    plain, caching, rng = policy_of(tiny_model, 0), policy_of(tiny_model, cached_tokens), Random(0)
    assert caching.activations
    assert not plain.activations
    # Prompts that part within a chunk and at its end, and equal chunks that follow different ones.
    starts = [[], [5] * 15, [5] * 16, [5] * 40, [6] * 16 + [5] * 24]
    replies = [Completion([*rng.choice(starts), 1], rng.choices(range(3), k=rng.randint(1, 20))) for _ in range(12)]
    for _ in range(8):
        for own, other in zip(plain.weights.values(), caching.weights.values(), strict=True):
            other.data.copy_(torch.nn.init.normal_(own, std=0.1))
        batch, results = rng.choices(replies, k=5), []
        for policy in (plain, caching):
            logits = policy.logits(batch)
            results.append((logits, torch.autograd.grad(logits.logsumexp(1).mean(), list(policy.weights.values()))))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_a_text_passes_the_frozen_blocks_once_until_the_cache_is_cleared(tiny_model):
    policy = policy_of(tiny_model, 10_000)
    counts = tokens_through_the_frozen_block(policy)
    replies = [Completion([5] * 30, [number, 1, 2]) for number in range(4)]
    warm_up(policy, [Example((), [reply], 1) for reply in replies])
    for reply in replies:
        policy.logits([reply])
    assert counts == [30 + 4 * 2]
    policy.activations.clear()
    policy.logits(replies[:1])
    assert counts == [38, 32]


@pytest.mark.parametrize(("kind", "depth"), [("llama", 1), ("gemma4", 0.5)])
def test_there_is_none_without_frozen_blocks_or_where_they_hand_keys_on(tiny_models, kind, depth):
    assert policy_of(tiny_models(kind), 10_000, depth).activations is None
