"""Imports reach Pawl's learner, and exports reach TRL and PEFT."""

import json
import math

import datasets
import pytest
import torch
import trl
from peft import PeftModel

from tests.dataio.conftest import chat, ticket
from tests.support import tiny
from tests.support.gateway import gateway
from tests.support.learning import learn
from tests.support.scripted import ScriptedEngine
from tests.support.serving import running
from tests.support.toolbox import create_toolbox


@pytest.mark.parametrize("kind", ["SFT", "DPO", "KTO"])
def test_trl_trains_a_step(site, tiny_model, kind):
    # Calls come only after the part of the file from which `datasets` takes its types.
    rows = [chat(f"Hi {number}", rating="down", correction="Hello!") for number in range(3)]
    site.import_([*rows, ticket("Lost", "cards", correction="fraud"), ticket("Gone", "cards", rating="up")])
    file = str(site.export(kind.lower()))
    data = datasets.Dataset.from_json(file, cache_dir=str(site.folder / "cache"), chunksize=1000)
    settings = getattr(trl, f"{kind}Config")(
        str(site.folder / "trl"), max_steps=1, use_cpu=True, bf16=False, save_strategy="no", report_to=[]
    )
    model, tokenizer = tiny.load(tiny_model)
    before = model.lm_head.weight.clone()
    trainer = getattr(trl, f"{kind}Trainer")(model, args=settings, train_dataset=data, processing_class=tokenizer)
    assert math.isfinite(trainer.train().training_loss)
    assert not torch.equal(model.lm_head.weight, before)

    column = {"SFT": "input_ids", "DPO": "chosen_ids", "KTO": "completion_ids"}[kind]
    call = '{"name": "route_ticket", "arguments": {"desk": "fraud"}}'
    assert sum(call in tokenizer.decode(row[column]) for row in trainer.train_dataset) == 1


def test_imports_become_a_version_that_peft_loads(site, tiny_model):
    engine = ScriptedEngine(str(tiny_model), tiny.load(tiny_model)[1])
    with running(engine.app) as engine_url, running(create_toolbox([]).streamable_http_app()) as url:
        servers = {"toolbox": {"url": f"{url}/mcp"}}
        settings = {"engine": {"model": engine.model, "urls": [engine_url]}, "learner": {"promote": "manual"}}
        site.configure({"mcp_servers": ["toolbox"]}, servers, **settings)
        assert site.import_([ticket("Lost", "cards", user="ann"), chat("Hi", correction="Hello!")], "--approve")[
            "added"
        ]
        settings["agents"] = {"support": site.config.agents["support"].model_dump(include={"system", "mcp_servers"})}
        with gateway(site.folder, settings, servers) as pawl:
            pawl.ask()
            assert site.import_([chat("Later"), chat("Unrated")])["added"] == 2
            pawl.rate(site.interactions()[-2].id, "up")
            run = learn(pawl)
    assert (run.version, run.metrics["new"], run.metrics["imported"]) == ("v1", 3, 3), run.reason
    assert "lookup" in [tool["function"]["name"] for tool in site.interactions()[0].steps[0].tools]

    folder = site.folder / "adapter"
    assert "base has no adapter" in site.run("export", folder, "--format=adapter").stderr
    assert site.run("export", folder, "--format=adapter", "--version=v1").exit_code == 0
    assert sorted(each.name for each in folder.iterdir()) == ["adapter_config.json", "adapter_model.safetensors"]
    assert json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"] == tiny_model.name
    probe = site.store.registry.version("support", "v1").probe
    with torch.no_grad():
        model = PeftModel.from_pretrained(tiny.load(tiny_model)[0], folder)
        logprobs = model(torch.tensor(probe.prompts[-1:])).logits[0, -1].log_softmax(-1)
    kept = logprobs.clamp(min=logprobs.topk(probe.TOP_LOGPROBS).values[-1])[probe.token_ids[-1]].tolist()
    assert kept == pytest.approx(probe.logprobs[-len(kept) :], abs=probe.effect / 10)

    assert site.run("export", folder, "--format=adapter", "--version=v1", "--force").exit_code == 0
    assert "other files" in site.run("export", site.folder, "--format=adapter", "--version=v1", "--force").stderr
    site.run("forget", "--user", "ann")
    assert "erased" in site.run("export", site.folder / "late", "--format=adapter", "--version=v1").stderr
