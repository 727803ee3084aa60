"""Recognises a request that quotes an earlier one's message, in a history that matches no logged reply.

Such a history cannot be trusted with the earlier tool results, but opting out and erasure must still reach it.
Messages are kept as keyed hashes, and only where they may be needed.
"""

from collections.abc import Iterable, Iterator
from typing import Literal

import orjson

from _pawl_core import Interaction, Json, text_of
from _pawl_core.privacy import COMMON_WORDS, word_matches
from _pawl_store.db.base import Database
from _pawl_store.log.prefix_chains import Chains
from _pawl_store.privacy.subjects import Subjects


class Quotes:
    def __init__(self, db: Database, subjects: Subjects) -> None:
        self._db = db
        self._subjects = subjects
        self._chains = Chains(db)

    def record(self, interactions: Iterable[Interaction]) -> None:
        rows = []
        for each in interactions:
            if each.stored and not each.background:
                history, own = _split(each.messages)
                # The latest is enough, since the request that sent it has quoted the one before.
                hashes = self._hashes("quoted", each.key, list(_telling(history))[-1:])
                hashes |= self._hashes("opted out", each.key, _telling(own) if each.opted_out else ())
                rows += [(digest, each.id) for digest in hashes]
        self._db.insert_many("message_hashes", ("hash", "interaction"), rows)

    def opted_out_senders(self, key: str, messages: list[Json]) -> set[str | None]:
        """Returns the users whose opted-out messages are in this history. None stands for those with no name."""
        sql = 'select distinct "user" from message_hashes join interactions on id = interaction where hash in ({})'
        hashes = self._hashes("opted out", key, _telling(_split(messages)[0]))
        return {row["user"] for row in self._db.rows_in(sql, hashes)}

    def quoting(self, interaction_id: str) -> set[str]:
        """Returns the same person's later requests that quote its message."""
        sql = """
            select id, created, key, "user", caller, conversation, fingerprint, messages, reply from interactions
        """
        for own in self._db.rows(f"{sql} where id = ?", [interaction_id]):
            hashes = self._hashes("quoted", own["key"], _telling(_split(self._messages(own))[1]))
            found = self._db.rows_in(f"{sql} join message_hashes on interaction = id where hash in ({{}})", hashes)
            return {each["id"] for each in found if each["created"] >= own["created"] and self._continues(each, own)}
        return set()

    def _continues(self, later: Json, own: Json) -> bool:
        if own["user"]:
            return bool(later["user"] == own["user"])
        if later["caller"] != own["caller"] or (later["user"] and later["conversation"] != own["conversation"]):
            return False
        # Anyone may have sent the same message, so it takes the reply too, and one that nobody else was given.
        alike = self._db.rows("select 1 from interactions where fingerprint = ? limit 2", [own["fingerprint"]])
        replies = {text_of(each).strip() for each in self._messages(later) if each["role"] == "assistant"}
        return len(alike) == 1 and text_of(orjson.loads(own["reply"])).strip() in replies

    def _messages(self, row: Json) -> list[Json]:
        return self._chains.get_objects(row["messages"])

    def _hashes(self, kind: Literal["quoted", "opted out"], key: str, texts: Iterable[str]) -> set[str]:
        return {self._subjects.of(kind, key, text) for text in texts}


def _split(messages: list[Json]) -> tuple[list[Json], list[Json]]:
    """Returns the history, which ends with the last reply, and the request's own messages."""
    end = max((at + 1 for at, each in enumerate(messages) if each["role"] == "assistant"), default=0)
    return messages[:end], messages[end:]


def _telling(messages: list[Json]) -> Iterator[str]:
    """Yields the user's messages, bar those that any conversation might have, such as "Yes, please"."""
    for content in (each["content"] or "" for each in messages if each["role"] == "user"):
        text = (content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)).strip()
        if any(word[0].casefold() not in COMMON_WORDS for word in word_matches(text)):
            yield text
