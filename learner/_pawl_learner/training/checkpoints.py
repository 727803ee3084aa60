"""A version's folder: a PEFT adapter that any engine can load, and the optimiser's state."""

import pickle
import shutil
import time
from contextlib import suppress
from pathlib import Path

import torch
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from _pawl_core import PawlError, first_line, rename_durably
from _pawl_core.modeling import text_adapter_weights
from _pawl_learner.model.policy import Policy, stays_frozen
from _pawl_learner.training.trainer import Trainer

_WEIGHTS = "adapter_model.safetensors"
_OPTIMIZER = "optimizer.pt"
_ABANDONED_SECONDS = 3600


def save(policy: Policy, trainer: Trainer | None, folder: Path) -> None:
    """The folder appears whole or not at all. Without a trainer it can be served, but not resumed."""
    for leftover in folder.parent.glob(".unfinished-*"):
        # Another learner may be writing a recent one, or have just renamed it.
        with suppress(FileNotFoundError):
            if leftover.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                shutil.rmtree(leftover)
    unfinished = folder.with_name(f".unfinished-{folder.name}")
    try:
        unfinished.mkdir(parents=True)
        policy.model.peft_config["default"].save_pretrained(str(unfinished))
        save_file(_adapter_weights(policy), unfinished / _WEIGHTS)
        if trainer:
            torch.save(trainer.state(), unfinished / _OPTIMIZER)
        rename_durably(unfinished, folder)
    except (OSError, SafetensorError, RuntimeError) as error:
        raise PawlError(f"cannot save to {folder.parent} ({first_line(error)}); is its disk full?") from error
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def load(policy: Policy, trainer: Trainer, folder: Path) -> None:
    load_weights(policy, folder)
    try:
        state = torch.load(folder / _OPTIMIZER, map_location="cpu", weights_only=True)
    except (OSError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise PawlError(f"cannot resume from {folder.name}: {first_line(error)}") from error
    trainer.restore(state)


def load_weights(policy: Policy, folder: Path) -> None:
    """Layers that the saved adapter lacks start as new ones, which change nothing until they are trained."""
    try:
        weights = load_file(folder / _WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise PawlError(f"cannot resume from {folder.name}: {first_line(error)}") from error
    base, own = policy.model.get_base_model(), _adapter_weights(policy)
    frozen = tuple(f"base_model.model.{name}.lora_" for name, _ in base.named_modules() if stays_frozen(base, name))
    weights = {name: each for name, each in text_adapter_weights(base, weights).items() if not name.startswith(frozen)}
    if not weights or any(name not in own or own[name].shape != weight.shape for name, weight in weights.items()):
        cause = "learner.rank has changed, or learner.depth is lower"
        raise PawlError(f"cannot resume from {folder.name}: {cause}; undo that, or roll back to base")
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise PawlError(f"cannot resume from {folder.name}: its weights are not finite")
    policy.reset()
    set_peft_model_state_dict(policy.model, weights)


def _adapter_weights(policy: Policy) -> dict[str, torch.Tensor]:
    return dict(get_peft_model_state_dict(policy.model, save_embedding_layers=False))
