"""Stores lists that begin alike only once.

A list is a chain of links, each named by a hash of itself and all before it. System prompts and the earlier turns
of a conversation are therefore shared, while a user's own links are reached only from that user's steps, and can be
deleted with them.
"""

import struct
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

import orjson

from pawl_core._records import Json
from pawl_core._store.database import Database

_TOKENS_PER_LINK = 64


def pack(code: str, numbers: Sequence[float]) -> bytes:
    return struct.pack(f"<{len(numbers)}{code}", *numbers)


def unpack(code: str, data: bytes) -> list[Any]:
    return [number for (number,) in struct.iter_unpack(f"<{code}", data)]


class Chains:
    def __init__(self, db: Database) -> None:
        self._db = db

    def put_objects(self, objects: Sequence[Json]) -> bytes | None:
        return self._put([orjson.dumps(each) for each in objects])

    def get_objects(self, tip: bytes | None) -> list[Json]:
        return [orjson.loads(link) for link in self._get(tip)]

    def put_tokens(self, tokens: Sequence[int]) -> bytes | None:
        starts = range(0, len(tokens), _TOKENS_PER_LINK)
        return self._put([pack("I", tokens[start : start + _TOKENS_PER_LINK]) for start in starts])

    def get_tokens(self, tip: bytes | None) -> list[int]:
        return unpack("I", b"".join(self._get(tip)))

    def _put(self, parts: list[bytes]) -> bytes | None:
        links = []
        tip: bytes | None = None
        for data in parts:
            previous, tip = tip, blake2b(data, digest_size=16, salt=tip or b"").digest()
            links.append((tip, previous, data))
        for link in reversed(links):
            if not self._db.write("insert into links values (?, ?, ?) on conflict do nothing", link):
                break  # This link is stored, and so are all before it.
        return tip

    def _get(self, tip: bytes | None) -> list[bytes]:
        sql = """
            with recursive chain (previous, data, depth) as (
                select previous, data, 0 from links where hash = ?
                union all
                select links.previous, links.data, depth + 1 from links join chain on links.hash = chain.previous
            )
            select data from chain order by depth desc
        """
        return [row["data"] for row in self._db.rows(sql, [tip])]
