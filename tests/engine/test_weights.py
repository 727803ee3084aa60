"""The embedded engine's rounded weights, checked against float32."""

import logging

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers.models.llama.modeling_llama import LlamaMLP

from _pawl_core import PawlError
from _pawl_core.modeling import adaptable_layers
from _pawl_engine.embedded import matrices
from _pawl_engine.embedded.matrices import BlockedInt8, FittedInt8, Int8Table, VnniTable, as_head, as_table
from _pawl_engine.embedded.quantise import round_to_nearest
from tests.engine.served import logprobs, serve, tokens
from tests.support import tiny

HAS_VNNI = bool(torch.cpu.get_capabilities().get("avx512_vnni"))
needs_vnni = pytest.mark.skipif(not HAS_VNNI, reason="the CPU has no AVX-512 VNNI")
ONE_OF_EACH_SORT = ("llama", "granitemoehybrid", "gpt_oss", "gemma4")


def on_a_grid(weight):
    """The nearest matrix that both int8 and bf16 hold exactly, so that only activations are left to be rounded."""
    step = (weight.abs().amax(1, keepdim=True).clamp(min=1e-3) / 127).log2().ceil().exp2()
    levels = (weight / step).round()
    return levels.scatter(1, levels.abs().argmax(1, keepdim=True), 127) * step


@pytest.mark.parametrize(
    ("form", "error"),
    [(Int8Table, 1e-2), *(pytest.param(form, 1e-3, marks=needs_vnni) for form in (VnniTable, BlockedInt8))],
)
@pytest.mark.parametrize(("count", "inputs"), [(1, 256), (5, 256), (5, 100), (70, 256)])
def test_8_bit_weights_multiply_each_token_to_its_own_precision(form, error, count, inputs):
    torch.manual_seed(0)
    weight, x = on_a_grid(torch.randn(2100, inputs)), torch.randn(count, inputs)
    weight[7] = 0
    # One activation dwarfs the rest and has no weight, so that a single byte would lose all that counts.
    weight[:, 3], x[:, 3] = 0, 30
    weight = on_a_grid(weight) * weight.any(1, keepdim=True)
    x *= torch.logspace(-4, 4, count)[:, None]
    x[1:2] = 0
    found, expected = form(round_to_nearest(weight)).multiply(x), x @ weight.T
    assert ((found - expected).norm(dim=1) <= error * expected.norm(dim=1)).all()


def test_a_weight_is_rounded_to_the_nearest_of_its_rows_255_levels():
    table = Int8Table(round_to_nearest(torch.tensor([[127, -63.4, 0.6, 0], [-2.54, 0.029, 1, 2]])))
    expected = [[-2.54, 0.02, 1, 2], [127, -63, 1, 0]]
    torch.testing.assert_close(table.rows(torch.tensor([[1, 0]])), torch.tensor([expected]))


def test_fitted_weights_err_less_on_new_inputs_like_the_sample_and_little_more_on_others():
    torch.manual_seed(0)
    weight, directions = torch.randn(64, 512), torch.randn(8, 512)
    sample, alike = (torch.randn(200, 8) @ directions + 0.3 * torch.randn(200, 512) for _ in range(2))
    sample[:, 5], sample[0] = 0, 0
    fitted, nearest = FittedInt8(weight, sample), Int8Table(round_to_nearest(weight))

    def ratio(x):
        return (fitted.multiply(x) - x @ weight.T).norm() / (nearest.multiply(x) - x @ weight.T).norm()

    assert ratio(alike) < 0.6
    assert ratio(torch.randn(200, 512)) < 1.3


def test_a_massive_activation_adds_nothing_to_the_error():
    torch.manual_seed(0)
    weight, sample = torch.randn(64, 512), torch.randn(200, 512)
    sample[0, 7] = 60_000
    errors = (FittedInt8(weight, sample).multiply(sample) - sample @ weight.T).norm(dim=1)
    assert errors[0] < 2 * errors.median() < 3


def test_embeddings_and_the_highest_logits_have_a_tenth_of_the_error_of_8_bits():
    torch.manual_seed(0)
    weight, x, ids = torch.randn(3000, 512).bfloat16(), torch.randn(5, 512), torch.tensor([[0, 2999, 2048]])
    exact, coarse, table = x @ weight.float().T, Int8Table(round_to_nearest(weight)), as_table(weight, "int8")
    top = exact.topk(20).indices
    assert (table.rows(ids) - weight[ids]).norm() < 0.1 * (coarse.rows(ids) - weight[ids]).norm()
    rounded = x @ coarse.rows(torch.arange(3000)).T
    # On other processors the product itself is rounded to bf16, which is as coarse.
    for head in (table, as_head(weight, "int8")) if matrices.keeps_activations_precise(x.device) else ():
        assert (head.multiply(x) - exact).gather(1, top).norm() < 0.1 * (rounded - exact).gather(1, top).norm()


def gaps_from_float32(kind, folder, dtype):
    """Serves a bf16 checkpoint on the grid with an adapter on all but `k_proj`, and compares a reply's logprobs."""
    model, _ = tiny.load(tiny.build_model(folder, kind, initializer_range=0.1, tie_word_embeddings=kind != "gpt_oss"))
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Embedding):
            layer.weight.data = on_a_grid(layer.weight.data)
    model.bfloat16().save_pretrained(folder)
    base = type(model).from_pretrained(folder, dtype=torch.float32)
    targets = [name for name in adaptable_layers(base) if not name.endswith("k_proj")]
    reference = get_peft_model(base, LoraConfig(r=4, lora_alpha=2, target_modules=targets, init_lora_weights=False))
    reference.eval().save_pretrained(folder / "adapter")
    with serve(folder, dtype=dtype) as served:
        served.load("a", folder / "adapter").raise_for_status()
        reply = served.ask("My card is lost. " * 6, model="a", seed=0)
    expected = tiny.logprobs_of(reference, reply["prompt_token_ids"], tokens(reply))
    return (torch.tensor(logprobs(reply)) - torch.tensor(expected)).abs()


@pytest.mark.parametrize(
    "kind",
    [each if each in ONE_OF_EACH_SORT else pytest.param(each, marks=pytest.mark.slow) for each in tiny.ARCHITECTURES],
)
def test_each_architecture_is_served_in_int8(kind, tmp_path, monkeypatch):
    # Fitting would take the weights off their grid, and its error could hide a small fault.
    monkeypatch.setattr(matrices, "round_for_inputs", lambda weight, x: (round_to_nearest(weight), x.new_ones(())))
    assert gaps_from_float32(kind, tmp_path, "int8").mean() < (5e-3 if HAS_VNNI else 0.05)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_a_processor_without_vnni_serves_rounded_weights_too(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert 1e-4 < gaps_from_float32("llama", tmp_path, dtype).mean() < 0.03


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    return tiny.build_model(
        tmp_path_factory.mktemp("wide"), hidden_size=512, num_hidden_layers=1, initializer_range=0.05
    )


def served_dtype_and_gap(folder, **settings):
    with serve(folder, device="cpu", **settings) as served:
        reply = served.ask(seed=0)
    expected = tiny.logprobs_of(tiny.load(folder)[0], reply["prompt_token_ids"], tokens(reply))
    return served.engine.dtype, max(abs(a - b) for a, b in zip(logprobs(reply), expected, strict=True))


def test_a_wide_model_is_rounded_unless_float32_is_asked_for(wide_model):
    assert served_dtype_and_gap(wide_model) == ("int8", pytest.approx(0.051, abs=0.05))
    assert served_dtype_and_gap(wide_model, dtype="float32") == ("float32", pytest.approx(0, abs=1e-4))


def test_a_model_that_reads_its_own_weights_falls_back_to_float32(wide_model, monkeypatch, caplog):
    def forward(self, x):
        weight = self.up_proj.weight.to_dense()
        return self.down_proj(self.act_fn(self.gate_proj(x)) * (x @ weight.T))

    monkeypatch.setattr(LlamaMLP, "forward", forward)
    with caplog.at_level(logging.WARNING):
        assert served_dtype_and_gap(wide_model) == ("float32", pytest.approx(0, abs=1e-4))
    assert "so it is served in float32" in caplog.text
    with pytest.raises(PawlError, match=r"engine\.dtype: .* does not run here with rounded weights"):
        served_dtype_and_gap(wide_model, dtype="int8")
