"""Multimodal wrappers, mixtures of experts, hybrids and sliding windows, from the learner to the engine and PEFT."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from _pawl_core.modeling import read_skeleton
from _pawl_core.models import load_model
from _pawl_learner.model.capacity import max_sample_tokens
from _pawl_learner.model.onednn import use_onednn
from _pawl_learner.model.policy import Policy, adapter_targets
from _pawl_learner.training import checkpoints
from _pawl_learner.training.gradients import summed_gradient
from _pawl_learner.training.trainer import Trainer
from _pawl_learner.types import Completion
from tests.engine.served import serve, tokens
from tests.support import tiny
from tests.support.samples import routed

pytestmark = pytest.mark.slow

WRAPPERS = [kind for kind, settings in tiny.ARCHITECTURES.items() if "vision_config" in settings]
PROMPT = "Route every ticket. " * 12


def policy_of(folder, depth=1):
    return Policy(*load_model(str(folder), "cpu"), rank=4, depth=depth)


def assert_serves(folder, adapter, reference):
    """Returns how many prompt tokens of a later request came from the cache."""
    with serve(folder) as served, ThreadPoolExecutor() as pool:
        served.load("a", adapter).raise_for_status()
        # Of several lengths and at once, so that they are decoded together.
        replies = list(pool.map(lambda count: served.ask(PROMPT + "Hello! " * count, model="a", seed=0), range(3)))
        replies.append(served.ask(PROMPT + "My card is lost.", model="a", seed=0))
    for reply in replies:
        logged = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]
        assert logged == pytest.approx(tiny.logprobs_of(reference, reply["prompt_token_ids"], tokens(reply)), abs=2e-3)
    return replies[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("kind", [kind for kind in tiny.ARCHITECTURES if kind != "llama"])
def test_it_trains_and_the_engine_and_peft_apply_the_adapter_alike(kind, tiny_models, tmp_path):
    policy = policy_of(folder := tiny_models(kind))
    use_onednn(policy.model)
    samples = [routed(policy, "cards", 1)] * 4
    before = summed_gradient(policy, samples[:1])[0]
    Trainer(policy, max_kl=1, batch_size=2).train(samples, samples[0].completions)
    assert summed_gradient(policy, samples[:1])[0] < before
    assert max_sample_tokens(policy.model, 2**34, None) == 8192
    # B starts at zero, so a layer that the loss does not reach would still have it.
    assert all(weight.any() for weight in policy.weights.values())
    checkpoints.save(policy, None, adapter := tmp_path / "adapter")

    reference, (reply,) = PeftModel.from_pretrained(tiny.load(folder)[0], adapter), samples[0].completions
    assert {name for name, _ in reference.named_parameters() if "lora_" in name} == set(policy.weights)
    learned = policy.logits([reply]).log_softmax(-1)[range(len(reply.tokens)), reply.tokens].tolist()
    assert learned == pytest.approx(tiny.logprobs_of(reference, reply.prompt, reply.tokens), abs=1e-3)
    cached = assert_serves(folder, adapter, reference)
    assert (cached > 40) == ("linear_attention" not in tiny.ARCHITECTURES[kind].get("layer_types", ()))


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapper_loses_its_towers_and_its_adapter_has_the_names_that_vllm_maps(kind, tiny_models, tmp_path):
    def has_tower(model):
        return any("vision_tower" in name or "visual" in name for name, _ in model.named_parameters())

    policy = policy_of(folder := tiny_models(kind), depth=0.5)
    assert has_tower(tiny.load(folder)[0])
    assert not has_tower(policy.model)
    checkpoints.save(policy, None, tmp_path / "adapter")
    # Each of these has "model.language_model." in its `hf_to_vllm_mapper`. vLLM 0.32 ignores a name that it cannot map.
    prefix = "base_model.model.model.language_model.layers."
    names = load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert {name.removeprefix(prefix).split(".")[0] for name in names} == ({"2", "3"} if kind == "gemma4" else {"1"})
    assert set(adapter_targets(read_skeleton(str(folder)), 0.5)) == policy.model.active_peft_config.target_modules


def test_routers_and_layers_that_vllm_would_apply_otherwise_get_no_adapter(tiny_models):
    def adapted(kind):
        return {name.split("layers.")[1] for name in adapter_targets(read_skeleton(str(tiny_models(kind))), 1)}

    assert "0.self_attn.k_proj" in (gemma := adapted("gemma4"))
    assert not gemma & {"0.router.proj", "1.self_attn.k_proj"}
    assert "1.mlp.shared_experts.up_proj" in (deepseek := adapted("deepseek_v3"))
    assert "1.self_attn.kv_b_proj" not in deepseek


@pytest.mark.parametrize(
    ("kind", "targets"),
    [("qwen3_5", ["q_proj", "up_proj"]), ("gemma3", ["q_proj", "fc1"])],
    ids=["named as for the text model alone", "with weights for the tower"],
)
def test_an_adapter_of_format_1_is_served_and_resumed(kind, targets, tiny_models, tmp_path):
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=4, target_modules=targets, init_lora_weights=False)
    released = get_peft_model(AutoModelForCausalLM.from_pretrained(folder := tiny_models(kind)), config).eval()
    released.save_pretrained(tmp_path)
    assert any("language_model" not in name for name in load_file(tmp_path / "adapter_model.safetensors"))
    assert_serves(folder, tmp_path, released)
    checkpoints.load_weights(policy := policy_of(folder), tmp_path)
    resumed = policy.logits([Completion([1, 2, 3], [4])]).log_softmax(-1)[0, 4].item()
    assert [resumed] == pytest.approx(tiny.logprobs_of(released, [1, 2, 3], [4]), abs=1e-4)


def test_an_earlier_adapter_is_resumed_without_its_weights_for_a_layer_that_is_now_frozen(tiny_models, tmp_path):
    config = LoraConfig(r=4, lora_alpha=4, target_modules=["o_proj", "kv_b_proj"], init_lora_weights=False)
    released = get_peft_model(tiny.load(folder := tiny_models("deepseek_v3"))[0], config)
    released.save_pretrained(tmp_path)
    checkpoints.load_weights(policy := policy_of(folder), tmp_path)
    name = "base_model.model.model.layers.1.self_attn.o_proj.lora_B.default.weight"
    assert torch.equal(policy.weights[name], released.get_parameter(name))
