"""Stores lists (messages, tools, token ids) so that a common prefix is stored only once.

A list is a chain of links, each named by a hash of itself and all before it. System prompts and the earlier turns
of a conversation are therefore shared, while a user's own links are reached only from that user's steps, and can be
deleted with them. An image is in several lists, so it is kept apart, under a hash of its own.

Hashes scatter, so each new one costs a page written in every index that holds it. A prompt's last link is in most of
those indexes and is seldom shared. If it is short, its name therefore begins with the time, and it is written beside
the other recent ones, at the price of a second copy when a later prompt has it too.
"""

import re
import struct
import time
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any, Literal

import orjson

from _pawl_core import Json
from _pawl_store.db.base import Database, Queries

_TOKENS_PER_LINK = 64
_HASH_BYTES = 16
_MAX_DATED_BYTES = 1024
# Inside a string of JSON these quotes would be escaped, so only a real field matches.
_IMAGE = re.compile(rb'url":"(data:[^"\\]+)"')
_IMAGE_NAME = re.compile(rb'url":"pawl-image:([0-9a-f]{32})"')
_UNUSED = """
    select hash, previous from links as link where hash in ({})
    and not exists (select 1 from links where previous = link.hash)
    and not exists (select 1 from interactions where messages = link.hash)
    and not exists (select 1 from steps where messages = link.hash)
    and not exists (select 1 from steps where tools = link.hash)
    and not exists (select 1 from steps where prompt_token_ids = link.hash)
    and not exists (select 1 from responses where settings = link.hash)
    and not exists (select 1 from responses where items = link.hash)
"""


def pack(code: str, numbers: Sequence[float]) -> bytes:
    if isinstance(numbers, memoryview):
        return bytes(numbers.obj)
    return struct.pack(f"<{len(numbers)}{code}", *numbers)


def packed_view(code: Literal["I", "f"], numbers: Sequence[float]) -> Any:
    """Returns a view that reads like the list, takes a tenth of its memory, and needs no packing later."""
    return memoryview(pack(code, numbers)).cast(code)


def unpack(code: str, data: bytes) -> list[Any]:
    return list(struct.unpack(f"<{len(data) // struct.calcsize(code)}{code}", data))


def undated(tip: bytes | None) -> bytes | None:
    """Returns a link's hash, without the time that its name may begin with."""
    return tip and tip[-_HASH_BYTES:]


def _hash(previous: bytes | None, data: bytes) -> bytes:
    return blake2b(data, digest_size=_HASH_BYTES, salt=previous or b"").digest()


class NewLinks:
    """Collects an interaction's lists. Each method returns its list's tip, which is the name of the last link."""

    def __init__(self) -> None:
        self._links: dict[bytes, tuple[bytes, bytes | None, bytes]] = {}
        self._dated: dict[bytes, tuple[bytes, bytes | None, bytes]] = {}
        self._date = (time.time_ns() // 1_000_000).to_bytes(6)
        self._images: dict[str, bytes] = {}

    def objects(self, objects: Sequence[Json]) -> bytes | None:
        """Equal lists get equal tips."""
        return self._chain(self._encoded(objects))

    def messages(self, messages: Sequence[Json]) -> bytes | None:
        """Equal lists get tips that are equal once `undated`."""
        return self._prompt(self._encoded(messages))

    def tokens(self, tokens: Sequence[int]) -> bytes | None:
        """Each link holds 64 tokens, and the last also holds the remainder."""
        packed, size = pack("I", tokens), 4 * _TOKENS_PER_LINK
        last = max(len(packed) // size - 1, 0) * size
        parts = [packed[start : start + size] for start in range(0, last, size)]
        return self._prompt([*parts, packed[last:]]) if packed else None

    def save(self, db: Database) -> None:
        stored = {row["hash"] for row in db.rows_in("select hash from links where hash in ({})", self._links)}
        # In one order everywhere, so that two writers of the same links cannot deadlock.
        missing = [self._links[link] for link in sorted(self._links.keys() - stored)] + sorted(self._dated.values())
        db.insert_many("links", ("hash", "previous", "data"), missing, ignore_duplicates=True)
        if self._images:
            uses = [(link, name.decode()) for link, _, data in missing for name in _IMAGE_NAME.findall(data)]
            self._save_images(db, uses)

    def _encoded(self, objects: Sequence[Json]) -> list[bytes]:
        return [
            _IMAGE.sub(self._extract_image, data) if b'"data:' in data else data for data in map(orjson.dumps, objects)
        ]

    def _extract_image(self, image: re.Match[bytes]) -> bytes:
        name = blake2b(image[1], digest_size=16).hexdigest()
        self._images[name] = image[1]
        return f'url":"pawl-image:{name}"'.encode()

    def _save_images(self, db: Database, uses: list[tuple[bytes, str]]) -> None:
        new = sorted({name for _, name in uses} & self._images.keys())
        db.write_many("insert into images values (?, ?) on conflict do nothing", [(n, self._images[n]) for n in new])
        db.write_many("insert into image_uses values (?, ?) on conflict do nothing", uses)

    def _chain(self, parts: list[bytes]) -> bytes | None:
        previous = None
        for data in parts:
            link = _hash(previous, data)
            self._links[link], previous = (link, previous, data), link
        return previous

    def _prompt(self, parts: list[bytes]) -> bytes | None:
        if not parts or len(last := parts[-1]) > _MAX_DATED_BYTES:
            return self._chain(parts)
        previous = self._chain(parts[:-1])
        link = self._date + _hash(previous, last)
        self._dated[link] = (link, previous, last)
        return link


class Chains(Queries):
    def get_objects(self, tip: bytes | None) -> list[Json]:
        return [orjson.loads(link) for link in self._get(tip)]

    def get_objects_with_images(self, tip: bytes | None) -> list[Json]:
        def inline(name: re.Match[bytes]) -> bytes:
            image = self.get_image(name[1].decode())
            return b'url":"%b"' % image if image else name[0]

        return [orjson.loads(_IMAGE_NAME.sub(inline, link)) for link in self._get(tip)]

    def get_image(self, name: str) -> bytes | None:
        """Returns the image as a data URL."""
        return next((row["data"] for row in self._db.rows("select data from images where hash = ?", [name])), None)

    def get_tokens(self, tip: bytes | None) -> list[int]:
        return unpack("I", b"".join(self._get(tip)))

    def release(self, tips: Iterable[bytes | None]) -> None:
        """Deletes each chain from its tip, back to the first link that something else still needs."""
        ends = set(tips)
        while unused := self._db.rows_in(_UNUSED, ends - {None}):
            hashes = [link["hash"] for link in unused]
            self._db.write_in("delete from links where hash in ({})", hashes)
            self._release_images(hashes)
            ends = {link["previous"] for link in unused}

    def _release_images(self, links: list[bytes]) -> None:
        if uses := self._db.rows_in("select image from image_uses where link in ({})", links):
            self._db.write_in("delete from image_uses where link in ({})", links)
            sql = "delete from images where hash in ({}) and not exists (select 1 from image_uses where image = hash)"
            self._db.write_in(sql, {use["image"] for use in uses})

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
