"""The audit log of admin commands. An entry is written before its command runs, and its outcome afterwards."""

import os
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from _pawl_core import Json
from _pawl_store.access.keys import BUILT_IN, SECRET, Keys
from _pawl_store.db.base import Database, decoded
from _pawl_store.privacy.subjects import Subjects

# No erasure reaches this log, so only these fields keep their values. None can hold a user's name or words.
_KEPT = {"agent", "agents", "version", "canary", "keep_ratings", "since", "until", "tool", "key", "revision", "lift"}
_KEPT |= {"if_live", "rated_before", "everywhere", "unmasked"}
_KEPT |= {"standing", "interaction", "now", "name", "role", "requests_per_minute", "tokens_per_day", "expires_in"}
_KEPT |= {"edit", "forget", "adds", "trusted", "blocked", "normal", "kind", "approve", "folder"}
_MAX_CHARACTERS = 200
_MAX_FIELDS = 32


def unix_user() -> str:
    return f"command line (uid {os.getuid()})"


class AuditLog:
    def __init__(self, db: Database, subjects: Subjects, keys: Keys) -> None:
        self._keys = keys
        self._db = db
        self._subjects = subjects

    def begin(self, actor: str, action: str, fields: Mapping[str, Any]) -> str:
        given = [(name, value) for name, value in fields.items() if value not in (None, False, ())][:_MAX_FIELDS]
        entry = {
            "id": f"{time.time_ns() // 1000:014x}{secrets.token_hex(4)}",
            "created": time.time(),
            "actor": actor,
            "action": SECRET.sub("…", action)[:_MAX_CHARACTERS],
            "fields": {name[:_MAX_CHARACTERS]: self._kept(name, value) for name, value in given},
        }
        self._db.insert("audit", entry)
        return str(entry["id"])

    def end(self, entry: str, outcome: str) -> None:
        self._db.write("update audit set outcome = ? where id = ?", [outcome, entry])

    def newest(self, limit: int, before: str | None = None) -> list[Json]:
        rows = self._db.rows("select * from audit where id < ? order by id desc limit ?", [before or "g", limit])
        return [decoded(row, "fields") for row in rows]

    def _kept(self, name: str, value: Any) -> Any:
        if name == "user":
            return f"#{self._subjects.user(str(value))}"
        if name == "key" and value not in BUILT_IN and not self._keys.named(str(value)):
            return "…"  # It may be a secret, given by mistake.
        is_fit = len(text := str(value)) <= _MAX_CHARACTERS and not SECRET.search(text)
        return (text if isinstance(value, Path) else value) if name in _KEPT and is_fit else "…"
