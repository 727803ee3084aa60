"""File helpers: the user's state folder, writes that survive a power cut, and deletion."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path


def state_folder() -> Path:
    """The user's XDG state folder for Pawl, which is outside any `data_dir`."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "pawl"


def fsync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def rename_durably(unfinished: Path, folder: Path) -> None:
    """Syncs a finished folder to disk and renames it, so that it appears whole or not at all."""
    fsync(*unfinished.rglob("*"), unfinished)
    unfinished.rename(folder)
    fsync(folder.parent)


def make_writable(folder: Path) -> None:
    """Lets the owner write to all of it. A copy of a write-protected folder is write-protected too."""
    for path in (folder, *folder.rglob("*")):
        if not (mode := path.lstat().st_mode) & stat.S_IWUSR:
            path.chmod(mode | stat.S_IWUSR)


def remove_folder(folder: Path) -> None:
    """Raises OSError if any of it remains. Another process may be deleting it too."""
    while folder.exists():
        with suppress(FileNotFoundError):
            make_writable(folder)
            shutil.rmtree(folder)
