"""The learner's memory on a GPU, through its own loader, for a model of any shape whose weights are all zero."""

import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from _pawl_core import Json
from _pawl_core.config import Config
from _pawl_learner.objectives.likelihood import Likelihood
from _pawl_learner.training.distributed import DataParallel
from _pawl_learner.training.gradients import summed_gradient
from _pawl_learner.types import Completion, Sample
from tests.support import tiny


def measure(shape: Json, base_weights: str, reply: Completion) -> dict[str, float]:
    """The peaks of loading the model and taking one gradient, in a process of their own."""
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as process:
        _write_zeros(Path(tiny.build_model(folder)), shape)
        return process.submit(_peaks, folder, base_weights, reply).result()


def _write_zeros(folder: Path, shape: Json) -> None:
    """Writes a safetensors file whose data is a hole, so that it takes no room on the disk."""
    config = AutoConfig.for_model(**shape, dtype="bfloat16", max_position_embeddings=2**17)
    config.save_pretrained(folder)
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).state_dict()
    entries, end = {}, 0
    for name, weight in weights.items():
        entries[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [end, end + weight.nbytes]}
        end += weight.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)


def _peaks(folder: str, base_weights: str, reply: Completion) -> dict[str, float]:
    config = Config(engine={"model": folder}, learner={"device": "cuda", "base_weights": base_weights})
    sample = Sample([Completion(reply.prompt, reply.tokens, form=list(range(len(reply.tokens))))], Likelihood())
    summed_gradient(DataParallel(config).policy, [sample])
    return {
        "measured_gib": torch.cuda.max_memory_allocated() / 2**30,
        "reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
    }
