"""What the tests need beside .venv: programs, and the packages that `tests/clients/setup` installs."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def program(name):
    return shutil.which(name) or _lacking(f"{name} is not installed")


def package(name):
    folder = ROOT / ".venv/tools" / name
    return folder if (folder / ".installed").exists() else _lacking(f"{folder} is not set up; run tests/clients/setup")


def node_script(script, folder):
    """The command that runs a copy of it, since Node looks for `openai` beside the script."""
    (folder / "node_modules").symlink_to(package("openai") / "node_modules")
    return [program("node"), shutil.copy(script, folder)]


def _lacking(reason):
    # `.ci/run` sets this, since a skip there would hide a broken set-up.
    (pytest.fail if os.environ.get("PAWL_TEST_NEEDS_CLIENTS") else pytest.skip)(reason)
