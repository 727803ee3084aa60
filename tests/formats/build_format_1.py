"""Builds a small data folder in format 1, with its config and a tiny model.

    python -m tests.formats.build_format_1 FOLDER

It uses none of Pawl's code, so it writes the same format whatever Pawl has become. The folder has three rated
interactions, a trusted rater, a lesson, a key and the live version v1. Its weights are seeded noise, and its probe is
the scripted engine's.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.formats.store_format_1 import write_store
from tests.support import tiny

ADMIN_KEY = "pawl_" + "0" * 48

_ADAPTER = "support-v1-df2728b5be5588cd"
_CONFIG = """\
[engine]
model = "model"

[learner]
promote = "manual"
rank = 2

[agents.support]
system = "Route every ticket."
mcp_servers = ["helpdesk"]
"""
# Inputs and outputs, in the optimiser's order.
_LAYERS = {
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (64, 32),
    "self_attn.v_proj": (64, 32),
    "self_attn.o_proj": (64, 64),
    "mlp.gate_proj": (64, 128),
    "mlp.up_proj": (64, 128),
    "mlp.down_proj": (128, 64),
}


def build(folder, store_url=""):
    (data := folder / "data").mkdir(parents=True)
    (folder / "pawl.toml").write_text(_CONFIG)
    key = r'"{\"name\":\"ops\",\"role\":\"admin\",\"agents\":[],\"created\":1798369125.9}"'
    (data / "ledger.jsonl").write_text(f'\n["version","support",1]\n["key",{key}]')
    write_store(data, store_url)
    tiny.build_model(folder / "model")
    _write_adapter(data / "adapters" / _ADAPTER)


def _write_adapter(folder):
    folder.mkdir(parents=True)
    generator = torch.Generator().manual_seed(0)
    weights = {
        f"base_model.model.model.layers.1.{layer}.lora_{part}.weight": 0.1 * torch.randn(shape, generator=generator)
        for layer, (inputs, outputs) in _LAYERS.items()
        for part, shape in (("A", (2, inputs)), ("B", (outputs, 2)))
    }
    save_file(weights, folder / "adapter_model.safetensors")
    lora = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": "model", "r": 2, "lora_alpha": 2}
    lora["target_modules"] = [f"model.layers.1.{layer}" for layer in _LAYERS]
    (folder / "adapter_config.json").write_text(json.dumps(lora))

    muon = {"lr": 0.3, "weight_decay": 0, "momentum": 0.8, "nesterov": True, "eps": 1e-7, "ns_steps": 5}
    muon |= {"ns_coefficients": (3.4445, -4.775, 2.0315), "adjust_lr_fn": "match_rms_adamw"}
    momenta = {number: {"momentum_buffer": weight / 10} for number, weight in enumerate(weights.values())}
    optimizer = {"state": momenta, "param_groups": [muon | {"params": list(momenta)}]}
    pace = {"full_rate": 0.3, "steps": 1, "caution": 1}
    torch.save({"optimizer": optimizer, "pace": pace, "practice": {}}, folder / "optimizer.pt")


if __name__ == "__main__":
    build(Path(sys.argv[1]))
