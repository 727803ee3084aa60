"""Keeps an index of each agent's lessons in memory, and finds those that are relevant to a request."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import orjson

from _pawl_control.lessons.details import Recipient
from _pawl_control.lessons.rules import in_force, write_pending
from _pawl_core import Json, Lesson, Version, character_ngrams, last_user_text, text_of
from _pawl_core.config import Config
from _pawl_store import Store

# A lesson is retrieved only if its request has at least this cosine similarity with the new one.
_MIN_SIMILARITY = 0.1
# How much of a conversation is searched for the details that it contains already.
_READ_MESSAGES, _READ_CHARACTERS = 16, 8000


class TfidfIndex:
    """TF-IDF over the character n-grams of lessons' requests."""

    def __init__(self, lessons: Sequence[Lesson]) -> None:
        self.lessons = lessons
        self.general = [each for each in reversed(lessons) if not each.request]
        bags = [character_ngrams(each.request) if each.request else set() for each in lessons]
        counts = Counter(ngram for bag in bags for ngram in bag)
        self._max_idf = math.log(len(bags) + 1) + 1
        self._idf = {ngram: self._max_idf - math.log(count) for ngram, count in counts.items()}
        self._postings: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
        for number, bag in enumerate(bags):
            for ngram, weight in self._unit_vector(bag).items():
                self._postings[ngram].append((number, weight))

    def search(self, request: str) -> list[Lesson]:
        """Returns the lessons with similar requests: the most similar first, and among equals the newest."""
        similarity: defaultdict[int, float] = defaultdict(float)
        for ngram, weight in self._unit_vector(character_ngrams(request)).items():
            for number, other in self._postings.get(ngram, ()):
                similarity[number] += weight * other
        ranked = sorted((-round(score, 9), number) for number, score in similarity.items() if score >= _MIN_SIMILARITY)
        return [self.lessons[number] for _, number in ranked]

    def _unit_vector(self, bag: set[str]) -> dict[str, float]:
        weights = {ngram: self._idf.get(ngram, self._max_idf) for ngram in bag}
        length = math.hypot(*weights.values())
        return {ngram: weight / length for ngram, weight in weights.items()}


def _still_needed(nearest: list[Lesson], inherited: set[str], trained_at: float) -> list[Lesson]:
    """Drops the lessons that the version has learned, and older ones that rank below a learned one.

    Lessons that training left unlearned are often wrong, so they must not move up. The operator's always stay.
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
        """Returns the lessons for a prompt. The most similar comes last, nearest to the request."""
        index = self._indexes.get(agent)
        if not (index and index.lessons and (request := last_user_text(messages))):
            return []
        nearest = index.search(request)[: self._config.agents[agent].lessons.per_request]
        needed = _still_needed(nearest, await self._inherited(version), version.created) if version else nearest
        lessons = index.general + needed[::-1]
        if not (self._config.privacy.filter and any(each.interaction for each in lessons)):
            return lessons
        conversation = "\n".join(text_of(each)[:_READ_CHARACTERS] for each in messages[:1] + messages[-_READ_MESSAGES:])
        recipient = Recipient(f"{self._config.agents[agent].system} {orjson.dumps(tools()).decode()} {conversation}")
        return [shown for each in lessons if (shown := recipient.shown(each))]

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
