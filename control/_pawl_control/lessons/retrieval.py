"""Keeps each agent's lessons at hand, and finds those that bear on a request."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import orjson

from _pawl_control.lessons.details import Recipient
from _pawl_control.lessons.rules import in_force, write_pending
from _pawl_core import Json, Lesson, Version, character_ngrams, last_request, text_of
from _pawl_core.config import Config
from _pawl_store import Store

# The cosine between two requests, below which one's lesson has nothing to say about the other.
_MIN_LIKENESS = 0.1
# So much of a conversation is searched for the words that its user has already.
_READ_MESSAGES, _READ_CHARACTERS = 16, 8000


class TfidfIndex:
    """TF-IDF over runs of characters."""

    def __init__(self, lessons: Sequence[Lesson]) -> None:
        self.lessons = lessons
        self.general = [each for each in reversed(lessons) if not each.request]
        bags = [character_ngrams(each.request) if each.request else set() for each in lessons]
        counts = Counter(fragment for bag in bags for fragment in bag)
        self._rarest = math.log(len(bags) + 1) + 1
        self._rarity = {fragment: self._rarest - math.log(count) for fragment, count in counts.items()}
        self._postings: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
        for number, bag in enumerate(bags):
            for fragment, weight in self._unit(bag).items():
                self._postings[fragment].append((number, weight))

    def like(self, request: str) -> list[Lesson]:
        """The likest first, and among equals the latest."""
        likeness: defaultdict[int, float] = defaultdict(float)
        for fragment, weight in self._unit(character_ngrams(request)).items():
            for number, other in self._postings.get(fragment, ()):
                likeness[number] += weight * other
        ranked = sorted((-round(score, 9), number) for number, score in likeness.items() if score >= _MIN_LIKENESS)
        return [self.lessons[number] for _, number in ranked]

    def _unit(self, bag: set[str]) -> dict[str, float]:
        weights = {fragment: self._rarity.get(fragment, self._rarest) for fragment in bag}
        length = math.hypot(*weights.values())
        return {fragment: weight / length for fragment, weight in weights.items()}


def _still_needed(nearest: list[Lesson], inherited: set[str], trained_at: float) -> list[Lesson]:
    """What training left unlearned is rich in mistakes, so it must not move up into the places of what has retired.

    Behind a nearer lesson that the weights have, only one that is newer than they are, or the operator's, is shown.
    """
    first_learned = next((at for at, each in enumerate(nearest) if each.learned_by in inherited), len(nearest))
    return [
        each
        for at, each in enumerate(nearest)
        if each.learned_by not in inherited and (at < first_learned or each.edited or each.changed > trained_at)
    ]


class LessonRetriever:
    def __init__(self, config: Config, store: Store) -> None:
        self._config = config
        self._store = store
        self._indexes: dict[str, TfidfIndex] = {}
        self._ancestors: dict[str, set[str]] = {}
        self._refreshing = asyncio.Lock()

    async def refresh(self) -> None:
        async with self._refreshing:
            await asyncio.to_thread(self._read)

    async def for_request(
        self, agent: str, version: Version | None, messages: list[Json], tools: Callable[[], list[Json]]
    ) -> list[Lesson]:
        """The likest last, where it is nearest to the request."""
        index = self._indexes.get(agent)
        if not (index and index.lessons and (request := last_request(messages))):
            return []
        nearest = index.like(request)[: self._config.agents[agent].lessons.per_request]
        needed = _still_needed(nearest, await self._inherited(version), version.created) if version else nearest
        lessons = index.general + needed[::-1]
        if not (self._config.privacy.filter and any(each.interaction for each in lessons)):
            return lessons
        said = "\n".join(text_of(each)[:_READ_CHARACTERS] for each in messages[:1] + messages[-_READ_MESSAGES:])
        reader = Recipient(f"{self._config.agents[agent].system} {orjson.dumps(tools()).decode()} {said}")
        return [shown for each in lessons if (shown := reader.shown(each))]

    async def _inherited(self, version: Version) -> set[str]:
        if (names := self._ancestors.get(version.adapter)) is None:
            names = await asyncio.to_thread(self._store.lineage.ancestors, version.agent, version.name)
            self._ancestors = dict([*self._ancestors.items()][-16:]) | {version.adapter: names}
        return names

    def _read(self) -> None:
        write_pending(self._config, self._store)
        for agent in self._config.agents:
            lessons = in_force(self._config, self._store, agent)
            if agent not in self._indexes or lessons != self._indexes[agent].lessons:
                self._indexes[agent] = TfidfIndex(lessons)
