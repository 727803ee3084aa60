"""Copies a version out as a plain PEFT adapter."""

import json
import shutil
from pathlib import Path

from _pawl_core import BASE, Json, PawlError, VersionState
from _pawl_core.config import Config
from _pawl_dataio.exporting.output import atomic_output
from _pawl_store import Store

_SETTINGS, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def export_adapter(config: Config, store: Store, agent: str, name: str | None, path: Path, *, force: bool) -> Json:
    """Exports the version called `name`, or the live version if that is None."""
    name = name or store.registry.state(agent).live
    if name == BASE:
        raise PawlError(f"{agent}@{BASE} has no adapter; name one of `pawl versions` with --version")
    if (version := store.registry.version(agent, name)) is None:
        raise PawlError(f"--version: {agent} has no version {name!r}")
    # A version that is only due for erasure is refused too, since its copy would outlive the erasure.
    if version.state is VersionState.ERASED or version.erase_by is not None:
        raise PawlError(f"{agent}@{name} learned from data that has been erased, so it cannot be exported")
    source = config.adapter_path(version.adapter)
    try:
        settings = json.loads((source / _SETTINGS).read_bytes())
        weights = (source / _WEIGHTS).open("rb")
    except (OSError, ValueError) as error:
        raise PawlError(f"cannot read {agent}@{name}: {error}") from error
    model = _without_folders(version.base_model, config)
    with weights, atomic_output(path, force=force, folder_of=(_SETTINGS, _WEIGHTS)) as folder:
        folder.mkdir()
        settings |= {"base_model_name_or_path": model, "inference_mode": True}
        (folder / _SETTINGS).write_text(json.dumps(settings, indent=2) + "\n")
        with (folder / _WEIGHTS).open("wb") as copy:
            shutil.copyfileobj(weights, copy)
    return {"version": name, "base_model": model, "rank": settings["r"]}


def _without_folders(model: str, config: Config) -> str:
    """Shortens a local path to its last part. A Hugging Face name stays whole."""
    is_local = model == config.engine.model and Path(config.engine.source).is_dir()
    return Path(model).name if is_local or model.startswith(("/", ".", "~")) or model.count("/") > 1 else model
