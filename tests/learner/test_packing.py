from collections import Counter
from copy import deepcopy
from random import Random

import pytest
import torch
from peft import get_peft_model

from _pawl_core.modeling import attention, recurrent_mixers, text_blocks
from _pawl_core.models import load_model
from _pawl_learner.model import policy as _policy
from _pawl_learner.model import recurrence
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


def assert_same_as_plain_passes(policy, folder):
    """The reference is another copy of the model, which Pawl has not touched, on transformers' own attention."""
    torch.manual_seed(0)
    weights = list(policy.weights.values())
    for weight in weights:
        torch.nn.init.normal_(weight, std=0.1)
    replies = random_replies(Random(0), 10)
    # A later step that extends an earlier one, one that does not, and a sample that is there twice.
    replies += [Completion([*replies[0].sequence, 7], [1, 2]), Completion([*replies[0].prompt, 7], [1, 2]), replies[1]]
    targets = torch.tensor([token for reply in replies for token in reply.tokens])

    def loss_and_gradient(logits, weights):
        loss = torch.nn.functional.cross_entropy(logits, targets)
        return loss, torch.cat([part.flatten() for part in torch.autograd.grad(loss, weights)])

    packed = loss_and_gradient(policy.logits(replies), weights)
    plain = get_peft_model(tiny.load(folder)[0], deepcopy(policy.model.active_peft_config))
    plain.load_state_dict(policy.weights, strict=False)
    plain.eval().set_attn_implementation("eager")
    rows = [plain(input_ids=torch.tensor([each.sequence])).logits[0, len(each.prompt) - 1 : -1] for each in replies]
    unpacked = loss_and_gradient(torch.cat(rows), [plain.get_parameter(name) for name in policy.weights])
    assert unpacked[1].abs().max() > 0.01
    torch.testing.assert_close(packed, unpacked, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("pack_tokens", [1024, 8], ids=["kept", "recomputed"])
@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_r5_the_packed_gradient_equals_the_unpacked_one(kind, pack_tokens, tiny_models, monkeypatch):
    monkeypatch.setattr(_policy, "KEPT_TOKENS", pack_tokens)
    monkeypatch.setattr(attention, "_BLOCK_QUERIES", 6)
    policy = Policy(*load_model(str(tiny_models(kind)), "cpu"), rank=4, depth=1)
    assert policy.shares_prefixes
    assert_same_as_plain_passes(policy, tiny_models(kind))


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_a_shared_prompt_is_computed_once(kind, tiny_models):
    base, tokenizer = load_model(str(tiny_models(kind)), "cpu")
    policy, counts = Policy(base, tokenizer, rank=4, depth=1), Counter()
    # A mixer is run in several calls, so its tokens are counted at a layer inside it.
    parts = [*text_blocks(base)[1], *(mixer.out_proj for mixer in recurrent_mixers(base))]
    for part in parts:
        part.register_forward_hook(lambda part, _, output: counts.update({part: output.shape[1]}))
    policy.logits([Completion([5] * 100, [number, 1, 2, 3]) for number in range(8)])
    assert [counts[part] for part in parts] == [100 + 8 * 3] * len(parts)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 8, "num_experts": 4, "moe_intermediate_size": 8}),
        ("llama", {"sliding_window": 8}),
    ],
    ids=["in the mask alone", "ignored by the model"],
)
def test_a_window_that_attention_is_not_told_of_acts_as_in_transformers(kind, shape, tmp_path):
    policy = Policy(*load_model(str(tiny.build_model(tmp_path, kind, **shape)), "cpu"), rank=4, depth=1)
    assert policy.shares_prefixes
    assert_same_as_plain_passes(policy, tmp_path)


def test_a_mixer_that_gets_a_tree_wrong_is_found_out_and_trained_unshared(tiny_models, monkeypatch, caplog):
    monkeypatch.setattr(recurrence._State, "get_recurrent_state", lambda *_, **__: None)
    policy = Policy(*load_model(str(folder := tiny_models("granitemoehybrid")), "cpu"), rank=4, depth=1)
    assert not policy.shares_prefixes
    assert "cannot share a prompt" in caplog.text
    assert_same_as_plain_passes(policy, folder)


@pytest.mark.parametrize(
    ("dtype", "window", "grouped"),
    [(torch.bfloat16, None, True), (torch.float32, None, False), (torch.bfloat16, 8, False)],
)
def test_off_the_cpu_heads_stay_grouped_only_where_flash_attention_can_run(dtype, window, grouped, monkeypatch):
    """Any other kernel that takes grouped heads holds heads x queries x keys scores."""
    calls = []

    def record(query, key, *_, enable_gqa, **__):
        calls.append((key.shape[1], enable_gqa))
        return query

    monkeypatch.setattr(attention, "scaled_dot_product_attention", record)
    query, key = (torch.empty(1, heads, 64, 16, dtype=dtype, device="meta") for heads in (8, 2))
    attention.CausalAttention()(query, key, key, attention.Scoring(1, window))
    assert calls == [(2, True) if grouped else (8, False)]


def test_the_backward_pass_stops_below_the_adapter(tiny_model):
    policy = Policy(*load_model(str(tiny_model), "cpu"), rank=4, depth=0.5)
    needs_gradient = []
    for layer in policy.model.get_decoder().layers:
        layer.register_forward_hook(lambda _, __, output: needs_gradient.append(output.requires_grad))
    policy.logits([Completion([1, 2], [3])])
    assert needs_gradient == [False, True]
