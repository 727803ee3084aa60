"""Files that must outlive a power cut."""

import os
from pathlib import Path


def flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def put_in_place(unfinished: Path, folder: Path) -> None:
    """The folder appears whole or not at all."""
    flush(*unfinished.rglob("*"), unfinished)
    unfinished.rename(folder)
    flush(folder.parent)
