"""The engine and the learner on a CUDA device, with tiny models."""

import json
import shutil

import pytest
import torch
from peft import PeftModel

from _pawl_core import PawlError
from _pawl_core.modeling import CausalAttention, Scoring
from _pawl_core.models import load_model, release_memory
from _pawl_learner.model.policy import Policy
from _pawl_learner.training.gradients import summed_gradient
from tests.engine.served import logprobs, serve, tokens
from tests.learner.test_vision import completion_of, learners_logprobs, showing
from tests.support import tiny
from tests.support.gateway import gateway
from tests.support.large import assert_practised, launch_two, policy_of, practising, randomised
from tests.support.learning import daemon, learn
from tests.support.samples import of_every_kind, routed
from tests.support.scripted import call
from tests.support.tiny_vision import FAMILIES, build_vision_model, picture
from tests.support.wire import ROUTE, user

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no CUDA device")

DEVICE = "cuda"
TICKET = "My card is lost."


@pytest.fixture(autouse=True)
def _whole_device():
    yield
    release_memory()
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture(scope="module")
def engine(tiny_model, tmp_path_factory):
    """A model that picks either desk."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("desk") / "model")
    tiny.teach(folder, [call("route_ticket", desk=desk).raw for desk in ("cards", "fraud")], user(TICKET), [ROUTE])
    with serve(folder, device=DEVICE) as served:
        yield {"model": str(folder), "urls": [str(served.http.base_url)]}


def share_to_cards(pawl):
    """Rates each reply too."""
    replies = [pawl.ask(TICKET, tools=[ROUTE], seed=seed, max_tokens=40) for seed in range(32)]
    liked = ["cards" in str(reply.choices[0].message.tool_calls) for reply in replies]
    for reply, up in zip(replies, liked, strict=True):
        pawl.rate(reply.id, "up" if up else "down")
    return sum(liked) / len(liked)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_the_engine_gives_the_logprobs_of_a_cpu(kind, tiny_models, tmp_path):
    reference = tiny.random_adapter(tiny_models(kind), tmp_path)
    penalties = {"logit_bias": {"40": 2}, "frequency_penalty": 1, "repetition_penalty": 2, "top_k": 50, "top_p": 0.9}
    with serve(tiny_models(kind), device=DEVICE) as served:
        served.load("a", tmp_path).raise_for_status()
        replies = [served.ask(TICKET * 10, model="a", **each) for each in ({}, penalties)]
        forced = served.ask(structured_outputs={"choice": ["cards"]})
    assert forced["choices"][0]["message"]["content"] == "cards"
    for reply in replies:
        logged = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]
        assert logged == pytest.approx(tiny.logprobs_of(reference, reply["prompt_token_ids"], tokens(reply)), abs=2e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.15)])
@pytest.mark.parametrize("kind", [*tiny.KINDS, "qwen3_5", "gemma3"])
def test_a_step_with_every_kind_of_sample_has_the_gradient_of_a_cpu(kind, dtype, tolerance, tiny_models):
    cpu = Policy(*load_model(str(tiny_models(kind)), "cpu"), rank=4, depth=1)
    gpu = Policy(*load_model(str(tiny_models(kind)), DEVICE, dtype), rank=4, depth=1)
    torch.manual_seed(0)
    for name, weight in cpu.weights.items():
        gpu.weights[name].data.copy_(torch.nn.init.normal_(weight, std=0.05))
    samples = of_every_kind(cpu)
    (expected_loss, expected), (loss, gradient) = (summed_gradient(each, samples) for each in (cpu, gpu))
    assert loss == pytest.approx(expected_loss, rel=tolerance)
    assert (gradient.cpu() - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_engine_and_the_learner_read_an_image_as_a_cpu_does(kind, tmp_path):
    folder, messages = build_vision_model(tmp_path, kind), showing(picture(1, (56, 24)))
    cpu, gpu = (Policy(*load_model(str(folder), device), rank=4, depth=1) for device in ("cpu", DEVICE))
    with serve(folder, device=DEVICE, dtype="float32") as served:
        reply = served.ask(messages=messages, seed=1, max_tokens=6, logit_bias={cpu.tower.processor.placeholder: -100})
    (expected,), (learners,) = (learners_logprobs(each, [completion_of(each, messages, reply)]) for each in (cpu, gpu))
    assert logprobs(reply) == pytest.approx(expected, abs=1e-3)
    assert learners == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_ratings_pass_the_gate_and_go_live_and_the_memory_is_given_back(dtype, engine, tmp_path):
    learner = {"device": DEVICE, "dtype": dtype, "depth": 1.0, "memory_share": 0.1}
    with gateway(tmp_path, {"engine": engine, "learner": learner, "agents": {"support": {}}}) as pawl:
        shares, held, learning = [], [], daemon(pawl)
        for version in ("v1", "v2", "v3"):
            shares.append(share_to_cards(pawl))
            (run,) = learning.run_once()
            held.append(torch.cuda.memory_allocated())
            assert (pawl.ended(run.id)["status"], run.version) == ("done", version)
            if pawl.admin("/agents/support")["live"] != version:
                pawl.http.post("/admin/agents/support/promote").raise_for_status()
        assert share_to_cards(pawl) > shares[0] + 0.15
        # Only the engine's copy of the third adapter is new, which takes 128 KiB. Its first took a workspace too.
        assert held[2] - held[1] <= 2**17

        step = pawl.record(pawl.ask(TICKET, tools=[ROUTE], max_tokens=40).id)["steps"][0]
        adapter = pawl.config.adapter_path(pawl.admin("/agents/support/versions/v3")["adapter"])
    on_a_cpu = PeftModel.from_pretrained(tiny.load(engine["model"])[0], adapter, torch_device="cpu")
    expected = tiny.logprobs_of(on_a_cpu, step["prompt_token_ids"], step["token_ids"])
    assert step["logprobs"] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_the_engine_proves_each_snapshot_of_grpo_practice(dtype, engine, tmp_path):
    calls = [{"name": "route_ticket", "arguments": {"desk": "cards"}}]
    cases = [{"prompt": TICKET, "tools": [ROUTE], "calls": calls, "split": "train"}]
    (tmp_path / "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    practice = {"environments": ["desk"], "recipe": "grpo", "episodes": 64, "group_size": 8, "groups_per_batch": 1}
    settings = {
        "engine": engine,
        "learner": {"device": DEVICE, "dtype": dtype, "depth": 1.0, "promote": "always"},
        "environments": {"desk": {"file": "cases.jsonl"}},
        "agents": {"support": {"practice": practice}},
    }
    with gateway(tmp_path, settings) as pawl:
        run = pawl.ended(learn(pawl).id)
    assert run["status"] == "done", run["reason"]
    assert (run["metrics"]["practice"]["episodes"], run["metrics"]["practice"]["missing"]) == (64, {})


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0.02), ("bfloat16", 0.15)])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "qwen3_5"])
def test_4_bits_give_the_gradient_of_a_cpu(kind, dtype, tolerance, tiny_models):
    # In the same dtype, so that both quantise the same weights. One on the edge between two codes may still differ.
    cpu, gpu = (randomised(policy_of(tiny_models(kind), "4bit", device=each, dtype=dtype)) for each in ("cpu", DEVICE))
    samples = of_every_kind(cpu)
    (expected_loss, expected), (loss, gradient) = (summed_gradient(each, samples) for each in (cpu, gpu))
    assert loss == pytest.approx(expected_loss, rel=tolerance)
    assert (gradient.cpu() - expected).norm() < tolerance * expected.norm()


def test_the_engine_proves_what_a_4_bit_learner_has_practised(tmp_path):
    with practising(tmp_path, DEVICE, "4bit") as pawl:
        learn(pawl)
        assert_practised(pawl)


def test_a_model_larger_than_the_share_is_trained_in_4_bits_by_default(tmp_path):
    folder = tiny.build_model(tmp_path, num_hidden_layers=32, hidden_size=512, intermediate_size=4096)
    whole = (folder / "model.safetensors").stat().st_size
    release_memory()
    share = (torch.cuda.memory_reserved() + 0.75 * whole) / torch.cuda.get_device_properties().total_memory
    before = torch.cuda.memory_allocated()
    policy = policy_of(folder, "auto", device=DEVICE, memory_share=share, max_sample_tokens=256)
    assert torch.cuda.memory_allocated() - before < whole / 4
    assert summed_gradient(policy, [routed(policy, "cards", 1)])[1].norm() > 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a CUDA device for each process")
def test_two_devices_share_the_weights_and_recover_together(tmp_path):
    with practising(tmp_path / "practice", DEVICE, "sharded") as pawl:
        launch_two(tmp_path, DEVICE, [tmp_path / "practice"])
        assert_practised(pawl)


@pytest.mark.parametrize("scoring", [{}, {"window": 1024}], ids=["full", "sliding"])
def test_float32_attention_over_16k_tokens_does_not_hold_its_scores(scoring):
    query, key = (torch.randn(1, heads, 16384, 128, device=DEVICE, requires_grad=True) for heads in (32, 8))
    torch.cuda.reset_peak_memory_stats()
    CausalAttention()(query, key, key, Scoring(0.1, **scoring)).sum().backward()
    # The scores of full attention would take 32 GiB.
    assert torch.cuda.max_memory_allocated() < 6 * 2**30


def test_a_share_too_small_for_the_model_names_the_setting(tmp_path):
    folder = tiny.build_model(tmp_path, head_dim=2**14)
    with pytest.raises(PawlError, match=r"does not fit.*learner\.memory_share"):
        load_model(str(folder), DEVICE, memory_share=1e-6)


def test_a_device_beyond_the_last_is_refused(tiny_model):
    with pytest.raises(PawlError, match="the last is cuda:"):
        load_model(str(tiny_model), f"cuda:{torch.cuda.device_count()}")
