"""What a probe tells apart, on tiny models: coarse arithmetic, another day and another template."""

import asyncio
import copy
import json
import math
import random
from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from operator import add
from pathlib import PurePath
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel

from _pawl_agent import EngineClient
from _pawl_agent.engines.probe import UnservableError, prove
from _pawl_agent.engines.probe_rules import disagreement
from _pawl_core import Probe
from _pawl_core.models import load_model
from _pawl_learner.model.policy import Policy
from _pawl_learner.model.probe import make_probe
from _pawl_learner.training.trainer import MIN_EFFECT
from tests.engine.served import serve
from tests.support import tiny

# Mean effects on the probe, in nats: from the least that is published to that of a well-trained adapter.
EFFECTS = (1.5 * MIN_EFFECT, 0.01, 0.03, 0.1, 0.3)


def version_with(probe, base_model="base"):
    return SimpleNamespace(agent="a", name="v1", adapter="a-v1", base_model=base_model, probe=probe)


class CoarseEngine:
    """Takes an `EngineClient`'s place, and computes in bf16, with the weights on a grid of `bits` if that is given."""

    name = "coarse"

    def __init__(self, policy, bits):
        self._model = copy.deepcopy(policy.model).bfloat16().eval()
        self._model.set_attn_implementation("sdpa")
        for name, weight in self._model.named_parameters():
            if bits and name.endswith(("proj.base_layer.weight", "proj.weight")):
                groups = weight.data.view(-1, 32)
                step = groups.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 0.5)
                groups.copy_((groups / step).round() * step)
        self._adapter, self._attention, self._base = None, "sdpa", {}

    def passes(self, probe, adapter, attention="sdpa"):
        """Another `attention` rounds otherwise than for the base model, as a GPU does in a batch of another size."""
        self._adapter, self._attention = adapter, attention
        try:
            asyncio.run(prove(self, version_with(replace(probe, rendered_runs=[])), PurePath()))
        except UnservableError:
            return False
        return True

    async def models(self):
        return [{"id": "a-v1"}]

    async def top_logprobs(self, model, prompts, count):
        if model != "base":
            return self._compute(self._adapter, self._attention, prompts, count)
        self._base = self._base or self._compute({}, "sdpa", prompts, count)
        return self._base

    @torch.no_grad()
    def _compute(self, adapter, attention, prompts, count):
        self._model.set_attn_implementation(attention)
        for name, weight in self._model.named_parameters():
            if "lora_B" in name:
                weight.copy_(adapter.get(name, 0))
        tops = {}
        for _, group in groupby(sorted(map(tuple, prompts), key=len), len):
            batch = list(group)
            top = self._model(input_ids=torch.tensor(batch)).logits[:, -1].float().log_softmax(1).topk(count)
            tops |= {p: dict(zip(i.tolist(), v.tolist(), strict=True)) for p, v, i in zip(batch, *top, strict=True)}
        return [tops[tuple(prompt)] for prompt in prompts]


@torch.no_grad()
def random_adapter(policy, effect):
    """Gives the policy an adapter with about this effect, and returns its weights and its probe."""
    weights = {name: weight for name, weight in policy.weights.items() if "lora_B" in name}
    for weight in weights.values():
        weight.normal_(std=1e-3)
    scale = effect / make_probe(policy).effect
    return {name: weight.mul_(scale).clone() for name, weight in weights.items()}, make_probe(policy)


def count_errors(folder, bits, trials):
    """Counts the wrong verdicts, by effect and by what the engine really serves."""
    model, tokenizer = load_model(str(folder), "cpu", "bfloat16")
    model.lm_head.weight *= 4  # Its top logits are then about 20, as a real model's, and are rounded as coarsely.
    torch.manual_seed(0)
    policy = Policy(model, tokenizer, rank=4, depth=0.5)
    engine, errors = CoarseEngine(policy, bits), Counter()
    for effect in EFFECTS:
        other, _ = random_adapter(policy, effect)
        for _ in range(trials):
            own, probe = random_adapter(policy, effect)
            errors[effect, "own"] += not engine.passes(probe, own)
            errors[effect, "base"] += engine.passes(probe, {})
            errors[effect, "unsteady base"] += engine.passes(probe, {}, "eager")
            errors[effect, "other"] += engine.passes(probe, other)
            other = own
    return +errors


@pytest.mark.parametrize("trials", [1, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("bits", [None, 6], ids=["bf16", "quantised"])
def test_an_adapter_passes_however_young_and_nothing_else_does_unless_rounding_hides_it(tiny_model, bits, trials):
    errors = count_errors(tiny_model, bits, trials)
    print(f"wrong verdicts in {trials} trials: {dict(errors)}")
    # Rounding alone moves this model by 0.08 nats. A hundredth of a nat is lost in that, and 0.03 is at the edge.
    allowed = dict(zip(EFFECTS, [trials, trials, math.ceil(0.9 * trials)], strict=False))
    for (effect, served), count in errors.items():
        assert served in ("unsteady base", "other")
        assert count <= allowed.get(effect, 0)


def test_an_engine_need_show_only_part_of_what_a_4_bit_learner_saw():
    rng = random.Random(0)
    base, effect, rounding, other = ([rng.gauss(0, size) for _ in range(384)] for size in (1, 0.3, 1.5, 0.3))
    probe = Probe([], [], [*map(add, base, effect)], base, [[1]] * 64, [[0] * 6] * 64, four_bit=True)
    served_base = [*map(add, base, rounding)]

    def verdict(probe, served_effect):
        return disagreement(probe, [*map(add, served_base, served_effect)], served_base)

    partly = [0.4 * each + 0.5 * noise for each, noise in zip(effect, other, strict=True)]
    assert verdict(probe, partly) is None
    assert "another adapter" in verdict(probe, other)
    assert "as the base model does" in verdict(probe, [0] * 384)
    assert "engine.model's weights" in verdict(replace(probe, four_bit=False), partly)


def test_a_probes_prompts_start_as_a_conversation_does(trained):
    assert {prompt[0] for prompt in trained.probe.prompts} == {trained.probe.prompt_token_ids[0]}


def refusal(served, probe, adapter):
    async def attempt():
        with closing(EngineClient(str(served.http.base_url).rstrip("/"))) as client:
            await prove(client, version_with(probe, served.engine.model_name), adapter)

    try:
        asyncio.run(attempt())
    except UnservableError as error:
        return str(error)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model whose template holds a date and takes an argument, with an adapter and its probe."""
    template = "{{ day | default('1 May') }}{{ '' if think is defined else '<|turn|>' }}" + tiny.TEMPLATE
    folder = tiny.build_model(tmp_path_factory.mktemp("dated"), template=template)
    policy = Policy(*load_model(str(folder), "cpu"), rank=4, depth=1)
    _, probe = random_adapter(policy, 0.1)
    policy.model.save_pretrained(folder / "adapter")
    with serve(folder) as served:
        yield SimpleNamespace(served=served, probe=probe, folder=folder, adapter=folder / "adapter", template=template)


@pytest.mark.parametrize("effect", [0.01, 0.3])
def test_8_bit_weights_pass_with_their_own_adapter_and_not_with_a_stronger_one(tiny_model, tmp_path, effect):
    torch.manual_seed(0)
    policy = Policy(*load_model(str(tiny_model), "cpu"), rank=4, depth=1)
    weights, probe = random_adapter(policy, effect)
    policy.model.save_pretrained(tmp_path / "own")
    for name, weight in weights.items():
        policy.weights[name].data.copy_(weight * (2 + 0.02 / effect))
    policy.model.save_pretrained(tmp_path / "stronger")
    with serve(tiny_model, dtype="int8", device="cpu") as served:
        assert refusal(served, probe, tmp_path / "own") is None
        served.http.post("/v1/unload_lora_adapter", json={"lora_name": "a-v1"}).raise_for_status()
        if served.engine.rounds_weights_only:
            assert "from the learner's" in refusal(served, probe, tmp_path / "stronger")


@pytest.mark.parametrize(
    ("old", "new", "passes"),
    [
        ("1 May", "22 September", True),
        ("{{ day", "{% set think = true %}{{ day", True),
        ("{{ message.content }}", "Today is 2 May. {{ message.content }} /nothink", True),
        ("<|turn|>", "### ", False),
        ("{{ message.content }}", "{{ message.content | upper }}", False),
    ],
    ids=["date", "argument", "words round the message", "another family", "other tokens"],
)
def test_only_a_template_that_is_really_another_fails(trained, monkeypatch, old, new, passes):
    monkeypatch.setattr(trained.served.engine.tokenizer, "chat_template", trained.template.replace(old, new))
    cause = refusal(trained.served, trained.probe, trained.adapter)
    assert cause is None if passes else "check its tokenizer and template" in cause


def test_a_probe_of_format_1_passes_on_a_later_day_and_only_for_its_adapter(trained):
    base, tokenizer = tiny.load(trained.folder)
    messages = [{"role": "user", "content": "What should happen next?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, day="30 April")

    def top(model):
        return model(torch.tensor([prompt])).logits[0, -1].log_softmax(0).topk(10).values.tolist()

    stored = {"messages": messages, "prompt_token_ids": prompt, "base_logprobs": top(base)}
    stored["logprobs"] = top(PeftModel.from_pretrained(base, trained.adapter))
    probe = Probe(**json.loads(json.dumps(stored)))
    assert refusal(trained.served, probe, trained.adapter) is None
    other = replace(probe, logprobs=[each - 1 for each in probe.logprobs])
    assert refusal(trained.served, other, trained.adapter)


@pytest.mark.parametrize(
    ("change", "param"),
    [({"prompt": [[10**6]]}, "prompt"), ({"prompt": [[1] * 8192]}, "prompt"), ({"max_tokens": 2}, "max_tokens")],
)
def test_the_embedded_engine_refuses_a_completion_that_it_cannot_make(trained, change, param):
    body = {"model": str(trained.folder), "prompt": [[1]], "max_tokens": 1, "logprobs": 1}
    response = trained.served.http.post("/v1/completions", json=body | {"return_tokens_as_token_ids": True} | change)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
