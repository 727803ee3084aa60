"""Which interactions the learner has searched for implicit signals."""

from collections.abc import Collection

from _pawl_core import Interaction
from _pawl_store.db.base import Queries, by_age

# SQL: the agent's latest interactions that could be learned from. Older ones are never scanned.
RECENT = f"""(
    select id from (
        select id, status, opted_out from interactions where agent = :agent
        order by {by_age("id")} desc limit 10000
    ) as latest where status = 'completed' and not opted_out
) as recent"""

_REGENERATED_WITHIN_SECONDS = 600


class SignalScan(Queries):
    def unscanned(self, agent: str, limit: int) -> list[str]:
        """Returns the ids of recent interactions that have not been scanned, latest first."""
        sql = f"""
            select id from {RECENT} where not exists (select 1 from heard where interaction = id)
            order by {by_age("id")} desc limit :limit
        """
        return [row["id"] for row in self._db.rows(sql, {"agent": agent, "limit": limit})]

    def mark(self, ids: Collection[str]) -> None:
        self._db.write_in("insert into heard select id from interactions where id in ({}) on conflict do nothing", ids)

    def replaced_by(self, again: Interaction) -> str | None:
        """Returns the id of the reply that `again` regenerates: the same sender's to the same request, just before."""
        named_conversation = again.conversation if again.conversation != again.id else None
        if not (again.user or named_conversation) or again.choice_of or again.pinned:
            return None
        sql = """
            select id from interactions where messages = (select messages from interactions where id = :id)
            and agent = :agent and key = :key and coalesce("user", '') = coalesce(:user, '')
            and coalesce(parent, '') = coalesce(:parent, '') and conversation = coalesce(:named, id)
            and status = 'completed' and choice_of is null and not pinned and not opted_out
            and created + seconds between :since and :created order by created desc limit 1
        """
        wanted = {name: getattr(again, name) for name in ("id", "agent", "key", "user", "parent", "created")}
        wanted |= {"named": named_conversation, "since": again.created - _REGENERATED_WITHIN_SECONDS}
        return next((row["id"] for row in self._db.rows(sql, wanted) if row["id"] != again.id), None)
