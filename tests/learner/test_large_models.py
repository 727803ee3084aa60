"""A frozen model in 4 bits, and the choice of how to hold it. `test_scaling.py` has the sharded one."""

import logging
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from _pawl_core import PawlError
from _pawl_core.config import LearnerConfig
from _pawl_learner.model import layout
from _pawl_learner.model.block_weights import large_weights
from _pawl_learner.model.four_bit import dequantise, quantise
from _pawl_learner.model.layout import LAYOUTS, choose_layout, device_memory
from _pawl_learner.model.probe import make_probe
from _pawl_learner.training import checkpoints
from _pawl_learner.training.gradients import summed_gradient
from benchmarks.sizing import SHAPES, Held
from tests.agent.test_probe import EFFECTS, random_adapter, refusal
from tests.engine.served import serve
from tests.support import tiny
from tests.support.large import policy_of, randomised
from tests.support.samples import routed

CPU = torch.device("cpu")


def rounded(folder, target):
    """Saves the model with its large weights as 4 bits give them back."""
    model, tokenizer = tiny.load(folder)
    for slots in large_weights(model):
        for slot in slots:
            slot.put(dequantise(*quantise(slot.weight.detach(), CPU), slot.weight))
    model.save_pretrained(target)
    tokenizer.save_pretrained(target)
    return target


QUICK = ("llama", "qwen3_moe")


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind not in QUICK)) for kind in tiny.ARCHITECTURES]
)
def test_4_bits_give_the_gradient_and_the_probe_of_the_rounded_model(kind, tiny_models, tmp_path):
    small = randomised(policy_of(tiny_models(kind), "4bit"))
    plain = randomised(policy_of(rounded(tiny_models(kind), tmp_path), "whole"))
    samples = [routed(plain, "cards", 1), routed(plain, "fraud", 0)]
    (loss, gradient), (expected_loss, expected) = (summed_gradient(each, samples) for each in (small, plain))
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    assert (gradient - expected).norm() < 1e-3 * expected.norm()
    assert make_probe(small).logprobs == pytest.approx(make_probe(plain).logprobs, abs=1e-3)
    assert small.shares_prefixes == plain.shares_prefixes


def test_4_bits_are_within_a_tenth_of_a_weight_of_any_shape():
    weight = torch.randn(3, 40, 48, generator=torch.Generator().manual_seed(0))
    codes, scales = quantise(weight, CPU)
    assert (codes.nbytes + scales.nbytes) * 8 / weight.numel() == 4.5
    assert 0.05 < (dequantise(codes, scales, weight) - weight).norm() / weight.norm() < 0.1


def test_fused_experts_are_quantised_and_their_router_is_not(tiny_models):
    model = tiny.load(tiny_models("qwen3_moe"))[0]
    names = {weight: name for name, weight in model.model.layers[0].named_parameters()}
    assert {names[slot.weight] for slot in large_weights(model)[0]} == {
        *(f"self_attn.{each}_proj.weight" for each in "qkvo"),
        *("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    }


def test_neither_loading_nor_a_step_holds_the_whole_model(tmp_path):
    # Fusing the experts and changing the dtype each make a copy, so the file's own pages are no help.
    folder = tiny.build_model(tmp_path, "qwen3_moe", num_hidden_layers=12, moe_intermediate_size=512)
    whole = sum(weight.nbytes for weight in tiny.load(folder)[0].parameters()) / 2
    with Held([]) as held:
        policy = policy_of(folder, "4bit", dtype="bfloat16")
        summed_gradient(policy, [routed(policy, "cards", 1)])
    assert held.peak < 0.6 * whole
    assert 0.28 * whole < policy.model.get_memory_footprint() < 0.32 * whole


def test_an_unquantised_engine_passes_a_4_bit_learners_probe_for_the_right_adapter_only(tiny_model, tmp_path):
    policy = policy_of(tiny_model, "4bit")
    policy.reset()
    checkpoints.save(policy, None, tmp_path / "none")
    with serve(tiny_model) as served:

        def verdict(probe, adapter):
            served.http.post("/v1/unload_lora_adapter", json={"lora_name": "a-v1"})
            return refusal(served, probe, tmp_path / adapter)

        for effect in EFFECTS:
            for name in ("other", "own"):
                _, probe = random_adapter(policy, effect)
                checkpoints.save(policy, None, tmp_path / f"{name}-{effect}")
            assert verdict(probe, f"own-{effect}") is None
            assert "another adapter" in verdict(probe, f"other-{effect}")
            assert "answers as the base model does" in verdict(probe, "none")


def chosen(model, gib, processes=1, **settings):
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[model]))
    choice, _ = choose_layout(LearnerConfig(**settings), skeleton, torch.bfloat16, gib * 2**30, processes)
    return next(name for name, each in LAYOUTS.items() if each == choice)


@pytest.mark.parametrize(
    ("model", "gib", "processes", "settings", "expected"),
    [
        ("8b", 36, 4, {}, "whole"),
        ("8b", 24, 1, {}, "whole"),
        ("8b", 24, 1, {"max_sample_tokens": 16384}, "4bit"),
        # No layout has room for such a sample, so it cannot decide.
        ("8b", 22, 1, {"max_sample_tokens": 10**6}, "whole"),
        ("32b", 36, 1, {}, "4bit"),
        ("32b", 80, 2, {"base_weights": "4bit"}, "4bit"),
        ("32b", 8, 1, {"base_weights": "whole"}, "whole"),
        ("70b", 80, 4, {}, "sharded"),
        ("70b", 36, 4, {}, "4bit-sharded"),
    ],
)
def test_the_first_layout_that_fits_is_chosen(model, gib, processes, settings, expected):
    assert chosen(model, gib, processes, **settings) == expected


def test_more_memory_never_takes_a_small_model_from_whole_to_4_bits(monkeypatch):
    small = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 28, "num_attention_heads": 16}
    monkeypatch.setitem(SHAPES, "small", SHAPES["8b"] | small | {"num_key_value_heads": 4, "head_dim": 64})
    choices = [chosen("small", tenths / 10) for tenths in range(20, 32)]
    assert (choices == sorted(choices), choices[-1]) == (True, "whole")


def test_what_cannot_be_done_says_why():
    with pytest.raises(PawlError, match=r'too large.*"4bit" takes about \d\d\.\d GiB.*has 24\.0 GiB.*memory_share'):
        chosen("70b", 24)
    with pytest.raises(PawlError, match=r'base_weights: "sharded" needs several processes.*torchrun'):
        chosen("8b", 80, base_weights="sharded")


def test_a_process_gets_its_share_of_a_card_or_of_the_machine(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=8000))
    monkeypatch.setattr(layout, "machine_memory", lambda: 1000)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    memories = [device_memory(torch.device(name), share) for name in ("cuda:1", "cpu") for share in (None, 0.5)]
    assert memories == [8000, 4000, 300, 250]


def test_a_model_that_does_not_fit_whole_is_loaded_in_4_bits_and_the_log_says_so(tmp_path, monkeypatch, caplog):
    folder = tiny.build_model(tmp_path, num_hidden_layers=8, intermediate_size=1024)
    whole = (folder / "model.safetensors").stat().st_size
    monkeypatch.setattr(layout, "machine_memory", lambda: whole)
    with caplog.at_level(logging.INFO):
        policy = policy_of(folder, "auto", memory_share=1, max_sample_tokens=8)
    assert 'chosen to fit: "4bit" takes about' in caplog.text
    assert policy.model.get_memory_footprint() < whole / 4
    assert make_probe(policy).four_bit
