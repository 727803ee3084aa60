"""Decides which slot holds each token's keys and values. Sequences that begin alike share slots."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Entry:
    # The entry before it (or the namespace, for a first token) and its token.
    key: tuple[Hashable, int]
    slot: int
    users: int = 0


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: dict[tuple[Hashable, int], Entry] = {}
        self._idle: OrderedDict[Entry, None] = OrderedDict()

    @property
    def available(self) -> int:
        return self.capacity - len(self._entries) + len(self._idle)

    def reuse(self, after: Hashable, token: int) -> Entry | None:
        if entry := self._entries.get((after, token)):
            entry.users += 1
            self._idle.pop(entry, None)
        return entry

    def claim(self, after: Hashable, token: int) -> Entry:
        if entry := self.reuse(after, token):
            return entry
        slot = len(self._entries)
        if slot == self.capacity:
            oldest, _ = self._idle.popitem(last=False)
            slot = self._entries.pop(oldest.key).slot
        entry = self._entries[after, token] = Entry((after, token), slot, users=1)
        return entry

    def release(self, entries: list[Entry]) -> None:
        # Last token first, so that no entry is evicted before those that follow it.
        for entry in reversed(entries):
            entry.users -= 1
            if not entry.users:
                self._idle[entry] = None
