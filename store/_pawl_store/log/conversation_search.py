"""Lists and searches the log as conversations, the latest active first. A filter may be met by any of their turns."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal, TypeAlias

import orjson

from _pawl_core import Json, folded
from _pawl_store.db.base import Database, by_age
from _pawl_store.feedback.ratings import APPROVAL
from _pawl_store.log.interactions import InteractionLog, InteractionSummary
from _pawl_store.log.search import unescaped

# One page of a search goes back through no more than this many interactions.
MAX_SCANNED = 2500

_BATCH = 500
_MAX_NAMED = 10
_SHOWN_CHARACTERS, _BEFORE_A_MATCH = 300, 40
# A shorter word, such as "7" or "bad", would be found in ids by chance.
_LEAST_OF_AN_ID = 8
# Forwarded headers tell apart only those with no `user`, since a user's token may be renewed.
_IDENTITY = 'key, "user", case when "user" is null then caller end as caller, conversation'
_COLUMNS = f"id, {by_age('id')} as age, created, agent, {_IDENTITY}, version, status, external_id"

# The columns in `_IDENTITY`. Clients choose conversations' names, so two users may have the same.
_Identity: TypeAlias = tuple[str, str | None, str | None, str]


@dataclass(frozen=True)
class ConversationQuery:
    # Words that must each occur somewhere in the conversation.
    q: str | None = None
    user: str | None = None
    version: str | None = None
    status: Literal["completed", "aborted", "failed"] | None = None
    rating: Literal["up", "down", "none"] | None = None

    @property
    def words(self) -> list[str]:
        return folded(self.q or "").split()


@dataclass(slots=True)
class _Turn:
    id: str
    # The id in a form that sorts by time.
    age: str
    created: float
    agent: str
    key: str
    user: str | None
    caller: str | None
    conversation: str
    version: str
    status: str
    external_id: str | None
    approvals: list[float] = field(default_factory=list)
    # What a search reads, besides the ids.
    texts: list[str] = field(default_factory=list)

    @property
    def identity(self) -> _Identity:
        return self.key, self.user, self.caller, self.conversation

    @property
    def rating(self) -> str | None:
        return ("up" if fmean(self.approvals) > 0.5 else "down") if self.approvals else None

    def conditions_met(self, words: list[str]) -> set[tuple[str, str | None]]:
        met = {("version", self.version), ("status", self.status), ("rating", self.rating)}
        if words:
            text = folded("\n".join([self.user or "", *self.texts]))
            ids = folded(f"{self.id} {self.conversation} {self.external_id or ''}").split()
            met |= {("word", word) for word in words if word in text or _is_among(word, ids)}
        return met


class ConversationSearch:
    def __init__(self, db: Database, log: InteractionLog) -> None:
        self._db = db
        self._log = log

    def page(
        self, agent: str, search: ConversationQuery, before: str | None, limit: int
    ) -> tuple[list[Json], str | None]:
        """Returns the matches and the next page's `before`. A short page is the last only if that is None.

        Conversations whose id or name is all of `q` head the first page however old they are, besides the `limit`.
        """
        named = self._named(agent, (search.q or "").strip())
        first = [] if before else list(self._matches(named, search).values())
        found: list[tuple[list[_Turn], _Turn]] = []
        scan = self._scan(agent, search, before, limit + 1, {turns[0].identity for turns in named})
        for scanned, (age, match) in enumerate(scan):
            if len(found) == limit or scanned == MAX_SCANNED:
                return self._described(first + found, search), before
            found += [match] if match else []
            before = age
        return self._described(first + found, search), None

    def turns_with(self, interaction_id: str) -> list[Json]:
        """Returns the id, time and agent of each interaction in this one's conversation, the earliest first."""
        for own in self._turns("id in ({})", [interaction_id]):
            turns = self._load(own.agent, [own.conversation]).get(own.identity, [])
            return [{"id": each.id, "created": each.created, "agent": each.agent} for each in turns]
        return []

    def _scan(
        self, agent: str, search: ConversationQuery, start: str | None, size: int, seen: set[_Identity]
    ) -> Iterator[tuple[str, tuple[list[_Turn], _Turn] | None]]:
        """Yields each interaction's age, latest first, with its conversation if it is the latest turn of a match."""
        before, loaded = start, dict[_Identity, list[_Turn]]()
        # `|| ''` makes SQLite choose the index on the user, where it would read all of the agent's interactions.
        of_agent = "agent || '' = :agent" if search.user else "agent = :agent"
        while True:
            conditions = {of_agent: agent, '"user" = :user': search.user, f"{by_age('id')} < :before": before}
            where = " and ".join(condition for condition, given in conditions.items() if given)
            sql = f"select {by_age('id')} as age, {_IDENTITY} from interactions where {where}"
            values = {"agent": agent, "user": search.user, "before": before, "size": size}
            rows = self._db.rows(f"{sql} order by {by_age('id')} desc limit :size", values)
            identities = [(row["key"], row["user"], row["caller"], row["conversation"]) for row in rows]
            new = set(identities) - seen
            seen |= new
            loaded |= self._load(agent, {name for *_, name in new - loaded.keys()})
            # One with a turn from `start` on was on an earlier page.
            whole = [loaded[each] for each in new if each in loaded and not (start and loaded[each][-1].age >= start)]
            matches = self._matches(whole, search)
            yield from ((row["age"], matches.pop(each, None)) for row, each in zip(rows, identities, strict=True))
            if len(rows) < size:
                return
            before, size = rows[-1]["age"], _BATCH

    def _named(self, agent: str, name: str) -> list[list[_Turn]]:
        if not name:
            return []
        meant = self._turns("id in ({})", [name]) + self._turns("external_id in ({})", [name])
        conversations = self._load(agent, {name, *(each.conversation for each in meant)}).values()
        return sorted(conversations, key=lambda turns: turns[-1].age, reverse=True)[:_MAX_NAMED]

    def _load(self, agent: str, names: Collection[str]) -> dict[_Identity, list[_Turn]]:
        """Returns the turns of the conversations that have these names, the earliest first."""
        turns = self._turns("conversation = id and id in ({})", names)
        turns += self._turns("conversation != id and conversation in ({})", names)
        conversations: defaultdict[_Identity, list[_Turn]] = defaultdict(list)
        for turn in sorted(turns, key=lambda each: each.age):
            if turn.agent == agent:
                conversations[turn.identity].append(turn)
        return conversations

    def _turns(self, condition: str, values: Iterable[str]) -> list[_Turn]:
        rows = self._db.rows_in(f"select {_COLUMNS} from interactions where {condition}", values)
        return [_Turn(**row) for row in rows]

    def _matches(
        self, conversations: list[list[_Turn]], search: ConversationQuery
    ) -> dict[_Identity, tuple[list[_Turn], _Turn]]:
        """Returns those that match, each with the first of its turns that meets the most conditions."""
        words = search.words
        self._read({turn.id: turn for turns in conversations for turn in turns}, with_text=bool(words))
        filters = {"version": search.version, "status": search.status, "rating": search.rating}
        wanted = {*((name, value) for name, value in filters.items() if value), *(("word", word) for word in words)}
        wanted.discard(("rating", "none"))
        matches = {}
        for turns in conversations:
            if search.user not in (None, "", turns[0].user):
                continue
            if search.rating == "none" and any(turn.approvals for turn in turns):
                continue
            met = [turn.conditions_met(words) & wanted for turn in turns]
            if set().union(*met) == wanted:
                matches[turns[0].identity] = turns, turns[met.index(max(met, key=len))]
        return matches

    def _read(self, turns: dict[str, _Turn], *, with_text: bool) -> None:
        """Gives the turns their ratings and their texts."""
        for name, gist in self._log.gists(turns if with_text else ()).items():
            turns[name].texts += [gist.request, *_calls(gist), gist.answer]
        sql = f"""
            select interaction, "user", comment, correction, {APPROVAL} as approval from feedback
            where source != 'judge' and interaction in ({{}})
        """
        for row in self._db.rows_in(sql, turns):
            turn = turns[row["interaction"]]
            turn.approvals += [] if row["approval"] is None else [row["approval"]]
            turn.texts += [row["comment"] or "", *_strings(orjson.loads(row["correction"])), row["user"] or ""]

    def _described(self, matches: list[tuple[list[_Turn], _Turn]], search: ConversationQuery) -> list[Json]:
        gists = self._log.gists({each.id for turns, _ in matches for each in (turns[0], turns[-1])})
        return [_row(turns, best, gists) | {"match": _excerpt(best.texts, search.words)} for turns, best in matches]


def _row(turns: list[_Turn], best: _Turn, gists: dict[str, InteractionSummary]) -> Json:
    first, last, ratings = gists.get(turns[0].id), gists.get(turns[-1].id), [turn.rating for turn in turns]
    return {
        "id": best.id,
        "conversation": best.conversation,
        "key": best.key,
        "user": best.user,
        "started": turns[0].created,
        "active": turns[-1].created,
        "turns": len(turns),
        "versions": list(dict.fromkeys(turn.version for turn in turns)),
        "up": ratings.count("up"),
        "down": ratings.count("down"),
        "failed": sum(turn.status == "failed" for turn in turns),
        "request": first.request[:_SHOWN_CHARACTERS] if first else "",
        "reply": (last.answer.strip() or ", ".join(_calls(last)))[:_SHOWN_CHARACTERS] if last else "",
    }


def _is_among(word: str, ids: list[str]) -> bool:
    return word in ids or (len(word) >= _LEAST_OF_AN_ID and any(word in each for each in ids))


def _calls(gist: InteractionSummary) -> list[str]:
    return [f"{name}({unescaped(arguments)})" for name, arguments in gist.calls]


def _strings(value: object) -> list[str]:
    """Returns the texts in a correction, without the field names of a message."""
    if isinstance(value, dict):
        value = [each for name, each in value.items() if name not in ("role", "type", "id")]
    if isinstance(value, list):
        return [text for each in value for text in _strings(each)]
    return [] if value is None else [str(value)]


def _excerpt(texts: list[str], words: list[str]) -> str | None:
    for text in texts:
        if places := [at for word in words if (at := text.casefold().find(word)) >= 0]:
            start = max(min(places) - _BEFORE_A_MATCH, 0)
            return "…" * bool(start) + text[start : start + _SHOWN_CHARACTERS]
    return None
