"""Quantised checkpoints: dequantised where transformers can, and else trained on their original weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from _pawl_control.status import learner_state
from _pawl_core import PawlError
from _pawl_core.config import Config
from _pawl_core.modeling import checkpoint
from _pawl_core.models import load_model
from _pawl_learner.model.original import load_trainable
from _pawl_learner.model.policy import Policy
from _pawl_learner.training.gradients import summed_gradient
from tests.engine.served import serve
from tests.support import tiny
from tests.support.large import policy_of
from tests.support.learning import learn, rated
from tests.support.samples import routed

pytestmark = pytest.mark.slow

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}
BLOCK = 16


def update_json(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def quantised(original, folder, settings, convert=None, card=None):
    """`convert` maps a weight and its name to what is stored for it. Without it the weights cannot be read at all."""
    shutil.copytree(original, folder)
    update_json(folder / "config.json", quantization_config=settings)
    weights, stored = load_file(folder / "model.safetensors"), {}
    for name, weight in weights.items() if convert else ():
        stored |= convert(name, weight) or {name: weight}
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    if card:
        (folder / "README.md").write_text(f"---\n{card}\n---\n# A model\n")
    return folder


def to_fp8(name, weight, suffix="_scale_inv"):
    if not name.endswith("_proj.weight") or "visual" in name:
        return None
    blocks = weight.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    return {name: (blocks / scales).reshape_as(weight).to(torch.float8_e4m3fn), name + suffix: scales[:, 0, :, 0]}


def fp8(original, folder, convert=to_fp8):
    return quantised(original, folder, {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}, convert)


def trainable(folder, **learner):
    return load_trainable(Config(engine={"model": str(folder)}, learner=learner), "cpu")


def assert_trains_and_is_served(folder, in_4_bits=True):
    policy = Policy(*trainable(folder), rank=4, depth=1)
    assert summed_gradient(policy, [routed(policy, "cards", 1)])[1].norm() > 0
    if in_4_bits:
        small = policy_of(folder, "4bit")
        assert summed_gradient(small, [routed(small, "cards", 1)])[1].norm() > 0
    else:
        with pytest.raises(PawlError, match=r"can load only whole.*set learner\.original_model"):
            policy_of(folder, "4bit")
    with serve(folder) as served:
        assert served.ask()["usage"]["completion_tokens"] == 12


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "qwen3_5"])
def test_fp8_is_dequantised(kind, tiny_models, tmp_path):
    folder, original = fp8(tiny_models(kind), tmp_path / "fp8"), tiny.load(tiny_models(kind))[0]
    errors = []
    for name, weight in trainable(folder)[0].named_parameters():
        expected = original.get_parameter(name)
        # FP8 keeps three bits after the leading one.
        torch.testing.assert_close(weight, expected, rtol=0.07, atol=1e-4)
        errors.append((weight - expected).abs().max())
    assert max(errors) > 1e-3
    assert_trains_and_is_served(folder)


def test_mxfp4_is_dequantised(tiny_models, tmp_path):
    def to_mxfp4(name, weight):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        experts, inputs, outputs = weight.shape
        # Each byte holds two weights, low half first: 0x2 is 1 and 0xB is -1.5. A scale of 124 is 2 ** -3.
        blocks = torch.full((experts, outputs, inputs // 32, 16), 0xB2, dtype=torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": torch.full(blocks.shape[:3], 124, dtype=torch.uint8)}

    folder = quantised(tiny_models("gpt_oss"), tmp_path / "mxfp4", {"quant_method": "mxfp4"}, to_mxfp4)
    weight = trainable(folder)[0].get_parameter("model.layers.0.mlp.experts.down_proj")
    assert (weight.dtype, weight[0, :4, 0].tolist()) == (torch.float32, [0.125, -0.1875] * 2)
    assert_trains_and_is_served(folder)


def test_compressed_tensors_is_dequantised_where_its_package_is_installed(tiny_model, tmp_path):
    def to_int8(name, weight):
        scales = weight.abs().amax(-1, keepdim=True) / 127
        return "_proj" in name and {name: (weight / scales).round().to(torch.int8), f"{name}_scale": scales}

    scheme = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "int", "strategy": "channel"}}
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized", "quantization_status": "compressed"}
    settings |= {"config_groups": {"all": scheme}, "ignore": ["lm_head"]}
    folder = quantised(tiny_model, tmp_path / "int8", settings, to_int8)
    torch.testing.assert_close(
        *(m.state_dict() for m, _ in (trainable(folder), tiny.load(tiny_model))), atol=0.01, rtol=0
    )
    assert_trains_and_is_served(folder, in_4_bits=False)


def test_bitsandbytes_is_dequantised(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "nf4")
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(tiny_model, quantization_config=settings, use_kernels=False).save_pretrained(
        folder
    )
    found, original = (m.model.layers[0].mlp.up_proj.weight for m, _ in (trainable(folder), tiny.load(tiny_model)))
    assert 0.05 < (found - original).norm() / original.norm() < 0.1
    assert_trains_and_is_served(folder, in_4_bits=False)


def test_fp8_whose_scales_transformers_would_ignore_is_refused(tiny_model, tmp_path):
    folder = fp8(tiny_model, tmp_path / "fp8", lambda name, weight: to_fp8(name, weight, "_scale"))
    with pytest.raises(PawlError, match=r"quantised with fp8.*learner\.original_model"):
        trainable(folder)


@pytest.mark.parametrize("method", ["awq", "gptq", "modelopt", "compressed-tensors", "bitsandbytes"])
def test_what_cannot_be_dequantised_says_what_to_do(method, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "find_spec", lambda _: None)
    folder = quantised(tiny_model, tmp_path / "model", {"quant_method": method})
    cause = f"pip install {method}" if method in ("compressed-tensors", "bitsandbytes") else "cannot dequantise"
    with pytest.raises(PawlError, match=rf"quantised with {method}.*{cause}.*set learner\.original_model"):
        trainable(folder)
    with pytest.raises(PawlError, match=rf"quantised with {method}.*{cause}.*engine\.vllm_command"):
        load_model(str(folder), "cpu")


@pytest.mark.parametrize("form", ["base_model: {}", "base_model:\n- {}"])
def test_the_original_is_found_on_the_card_and_stops_as_the_served_model_does(form, tiny_model, tmp_path):
    card = form.format(tiny_model) + "\nbase_model_relation: quantized"
    folder = quantised(tiny_model, tmp_path / "awq", AWQ, card=card)
    update_json(folder / "generation_config.json", eos_token_id=[7, 8])
    model = trainable(folder)[0]
    assert torch.equal(model.lm_head.weight, tiny.load(tiny_model)[0].lm_head.weight)
    assert model.generation_config.eos_token_id == [7, 8]


@pytest.mark.parametrize(
    ("card", "error"),
    [
        ("base_model: {}", "quantised from, which may be '{}'"),
        ("base_model: {}\nbase_model_relation: finetune", "quantised from, which may be '{}'"),
        ("base_model: [{0}, {0}]\nbase_model_relation: quantized", "quantised from$"),
        ("base_model: [", "quantised from$"),
        ("base_model: {}/gone\nbase_model_relation: quantized", "its card's base_model: cannot load.*original_model"),
    ],
)
def test_a_card_that_does_not_name_the_original_is_not_followed(card, error, tiny_model, tmp_path):
    with pytest.raises(PawlError, match=error.format(tiny_model)):
        trainable(quantised(tiny_model, tmp_path / "awq", AWQ, card=card.format(tiny_model)))


def test_another_model_is_refused_as_the_original(tiny_model, tmp_path):
    folder = quantised(tiny_model, tmp_path / "awq", AWQ)
    renamed = shutil.copytree(tiny_model, tmp_path / "renamed") / "tokenizer.json"
    renamed.write_text(renamed.read_text().replace("<tool_call>", "<call>"))
    for original, cause in {
        tiny.build_model(tmp_path / "wider", intermediate_size=256): "differ in the shape of layers.0.mlp.gate_proj",
        renamed.parent: "their tokenizers differ",
        folder: "is quantised with awq.*name the unquantised model",
    }.items():
        with pytest.raises(PawlError, match=rf"^learner\.original_model: .*{cause}"):
            trainable(folder, original_model=str(original))


def test_status_asks_for_the_original_and_the_ratings_wait_for_it(start, engine, tiny_model, tmp_path):
    engine.model = str(quantised(tiny_model, tmp_path / "awq", AWQ))
    rated(pawl := start())
    assert learn(pawl).status == "failed"
    assert "set learner.original_model" in learner_state(pawl.config, pawl.store, "support")["last_outcome"]
    # A folder is found from the config file's own.
    shutil.copytree(tiny_model, tmp_path / "original")
    run = learn(start(original_model="original"))
    assert (run.version, run.metrics["new"]) == ("v1", 1)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_a_loaded_model_takes_no_kernels_from_the_hub(kind, tiny_models):
    """On a GPU, it would download them at each switch to or from training."""
    assert not load_model(str(tiny_models(kind)), "cpu")[0].use_kernels
