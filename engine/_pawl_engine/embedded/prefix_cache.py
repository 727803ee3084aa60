"""Assigns each token a slot in the KV cache. Sequences share the slots of a common prefix, and eviction is LRU."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Entry:
    # The previous token's entry (or the namespace, for a first token), and this token's id.
    key: tuple[Hashable, int]
    slot: int
    ref_count: int = 0


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: dict[tuple[Hashable, int], Entry] = {}
        self._evictable: OrderedDict[Entry, None] = OrderedDict()

    @property
    def available(self) -> int:
        return self.capacity - len(self._entries) + len(self._evictable)

    def reuse(self, previous: Hashable, token: int) -> Entry | None:
        if entry := self._entries.get((previous, token)):
            entry.ref_count += 1
            self._evictable.pop(entry, None)
        return entry

    def allocate(self, previous: Hashable, token: int) -> Entry:
        if entry := self.reuse(previous, token):
            return entry
        slot = len(self._entries)
        if slot == self.capacity:
            oldest, _ = self._evictable.popitem(last=False)
            slot = self._entries.pop(oldest.key).slot
        entry = self._entries[previous, token] = Entry((previous, token), slot, ref_count=1)
        return entry

    def release(self, entries: list[Entry]) -> None:
        # Last token first, so that no entry is evicted before those that follow it.
        for entry in reversed(entries):
            entry.ref_count -= 1
            if not entry.ref_count:
                self._evictable[entry] = None
