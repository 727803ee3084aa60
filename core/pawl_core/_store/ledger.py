"""What a restore must not undo. It is a file beside the store, so that it outlives the store.

Each line is a JSON list: a kind, and then hashes, ids, numbers or a key's name, role and limits. It has no user's name
or words.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeAlias

import orjson

log = logging.getLogger(__name__)

Kind: TypeAlias = Literal["backup", "user", "interaction", "deleted", "version", "key", "revoked"]
Entry: TypeAlias = tuple[Any, ...]


class Ledger:
    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, kind: Kind, *facts: str | int) -> None:
        """A ledger that cannot be written must not stop an erasure or a revocation."""
        try:
            self.write(kind, *facts)
        except OSError as error:
            log.warning("store.ledger: cannot write %s (%s), so a restore may undo this", self.path, error.strerror)

    def write(self, kind: Kind, *facts: str | int) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with self.path.open("ab") as file:
            # The line break goes first, to end a line that a crash or a full disk cut short.
            file.write(b"\n" + orjson.dumps([kind, *facts]))
            file.flush()
            os.fsync(file.fileno())

    def since(self, backup: str) -> list[Entry] | None:
        """None if this ledger does not know of that backup."""
        entries = self._entries()
        return list(entries) if ("backup", backup) in entries else None

    def _entries(self) -> Iterator[Entry]:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            for line in file:
                with suppress(orjson.JSONDecodeError):
                    yield tuple(orjson.loads(line))
