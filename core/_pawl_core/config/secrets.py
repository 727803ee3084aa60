"""The environment variables that hold keys, which the config file never does."""

import os
import re
from typing import Literal

ENGINE_KEY = "PAWL_ENGINE_KEY"
SIMULATED_USER_KEY = "PAWL_SIMULATED_USER_KEY"
WEBHOOK_SECRET = "PAWL_WEBHOOK_SECRET"
_KEYS = ("PAWL_API_KEY", "PAWL_ADMIN_KEY", ENGINE_KEY, SIMULATED_USER_KEY, WEBHOOK_SECRET)


def engine_key() -> str:
    return os.environ.get(ENGINE_KEY, "").strip()


def key_variable(role: Literal["judge", "teacher"], name: str) -> str:
    """The variable that holds a hosted model's key. `name` is the judge's, or that of the teacher's agent."""
    return re.sub(r"[.-]", "_", f"pawl_{role}_{name}_key").upper()


def holds_a_key(variable: str) -> bool:
    return variable in _KEYS or bool(re.fullmatch(r"PAWL_(JUDGE|TEACHER)_.+_KEY", variable))
