"""One pass of fine-tuning by Pawl's trainer and by TRL's `SFTTrainer`, on the same model, adapter and replies.

Each runs in a new process, so that it starts with cold caches and has a peak of memory to itself.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from io import StringIO
from multiprocessing import get_context
from os import getpid
from random import Random
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import torch

from _pawl_core import Json
from _pawl_core.config.learning import LearnerConfig
from _pawl_learner.model.onednn import use_onednn
from _pawl_learner.model.policy import Policy, adapter_targets
from _pawl_learner.objectives.likelihood import Likelihood
from _pawl_learner.training.batches import in_batches
from _pawl_learner.training.trainer import Trainer
from _pawl_learner.types import Completion, Sample
from benchmarks._report import PeakMemory
from benchmarks._trl import one_pass

# Gives a frozen model and its tokenizer. It is pickled.
Loader: TypeAlias = Callable[[], tuple[Any, Any]]
_Pass: TypeAlias = Callable[[], object]

_SETTINGS = LearnerConfig()


def clock() -> float:
    """Waits for the accelerator, if any, to finish its queued work, and returns the time."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def compare_passes(load: Loader, replies: Sequence[Completion], *, trl_checkpoints: bool = False) -> Json:
    """`trl_checkpoints` has TRL recompute its activations. Pawl decides that for itself."""
    samples = [
        Sample([Completion(each.prompt, each.tokens, form=list(range(len(each.tokens))))], Likelihood())
        for each in replies
    ]
    figures: Json = {"tokens": sum(len(each.sequence) for each in replies)}
    for name, arguments in {"": (_pawl, load, samples), "trl_": (_trl, load, samples, trl_checkpoints)}.items():
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            figures |= {name + key: value for key, value in process.submit(_measure, *arguments).result().items()}
    assert figures.pop("trl_dtype") == figures["dtype"]
    figures |= {"speedup": figures["trl_seconds"] / figures["seconds"], "memory": figures["gib"] / figures["trl_gib"]}
    return {f"sft_{name}": value for name, value in figures.items()}


def _measure(prepare: Callable[..., _Pass], load: Loader, *arguments: object) -> Json:
    with PeakMemory([getpid()]) as resident, TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        model, tokenizer = load()
        dtype, run = str(model.dtype).removeprefix("torch."), prepare(model, tokenizer, folder, *arguments)
        started = clock()
        run()
        seconds = clock() - started
    gib = torch.cuda.max_memory_allocated() / 2**30 if model.device.type == "cuda" else resident.gib
    return {"dtype": dtype, "seconds": seconds, "gib": gib}


def _pawl(model: Any, tokenizer: Any, folder: str, samples: list[Sample]) -> _Pass:
    """The time includes measuring KL before and after, on one reply."""
    policy = Policy(model, tokenizer, _SETTINGS.rank, _SETTINGS.depth)
    use_onednn(policy.model)
    trainer = Trainer(policy, max_kl=torch.inf, batch_size=_SETTINGS.batch_size)
    trainer.state()  # Calibrates the rate, which is done once in an adapter's life.
    return lambda: trainer.train(samples, samples[0].completions)


def _trl(model: Any, tokenizer: Any, folder: str, samples: list[Sample], checkpoints: bool) -> _Pass:
    """It gets the batches that Pawl makes, in their order."""
    # Imported here, so that they take none of the other side's memory.
    from datasets import Dataset, disable_progress_bars
    from peft import LoraConfig
    from trl.trainer.sft_config import SFTConfig
    from trl.trainer.sft_trainer import SFTTrainer

    disable_progress_bars()
    batches = in_batches(samples, _SETTINGS.batch_size, Random(0))
    replies = (sample.completions[0] for batch in batches for sample in batch.samples)
    rows = [
        {"input_ids": each.sequence, "completion_mask": [0] * len(each.prompt) + [1] * len(each.tokens)}
        for each in replies
    ]
    settings = SFTConfig(
        folder,
        per_device_train_batch_size=_SETTINGS.batch_size,
        train_sampling_strategy="sequential",
        max_length=None,
        completion_only_loss=True,
        **one_pass(model, activation_checkpointing=checkpoints),
    )
    rank, targets = _SETTINGS.rank, adapter_targets(model, _SETTINGS.depth)
    adapter = LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, task_type="CAUSAL_LM")
    dataset = Dataset.from_list(rows)
    return SFTTrainer(model, settings, train_dataset=dataset, processing_class=tokenizer, peft_config=adapter).train
