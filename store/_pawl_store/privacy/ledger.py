"""An append-only record of what a restore must not undo, such as erasures and revoked keys.

It is a file, so that it outlives the store, with a copy that outlives `data_dir`. Each line is a JSON list: a kind,
and then hashes, ids, numbers or a key's name, role and limits. It has no user's name or words.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias

import orjson

log = logging.getLogger(__name__)

Kind: TypeAlias = Literal[
    "backup", "user", "interaction", "deleted", "version", "key", "revoked", "lesson", "mark", "withdrawn"
]
LedgerEntry: TypeAlias = tuple[Any, ...]


class Ledger:
    def __init__(self, path: Path, copy: Path) -> None:
        self.path = path
        self._copy = copy

    def add(self, kind: Kind, *facts: str | float) -> None:
        """Like `write`, but only warns on failure, which must not stop an erasure or a revocation."""
        try:
            self.write(kind, *facts)
        except OSError as error:
            log.warning("store.ledger: cannot write %s (%s), so a restore may undo this", self.path, error.strerror)

    def write(self, kind: Kind, *facts: str | float) -> None:
        # The line break goes first, to end a line that a crash or a full disk cut short.
        line = b"\n" + orjson.dumps([kind, *facts])
        # Only a store that has been backed up needs the copy. A user with no home folder gets none.
        with suppress(OSError):
            if kind == "backup" or self._copy.exists():
                _append(self._copy, line)
        _append(self.path, line)

    def since(self, backup: str) -> list[LedgerEntry] | None:
        """Returns the entries that follow a backup's, earliest first, or None if neither file records that backup."""
        for path in (self.path, self._copy):
            entries = _entries(path)
            if ("backup", backup) in entries:
                return list(entries)
        return None


def _append(path: Path, line: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with open(path, "ab", opener=partial(os.open, mode=0o600)) as file:
        file.write(line)
        file.flush()
        os.fsync(file.fileno())


def _entries(path: Path) -> Iterator[LedgerEntry]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(orjson.JSONDecodeError):
                yield tuple(orjson.loads(line))
