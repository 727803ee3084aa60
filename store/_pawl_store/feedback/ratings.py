"""Ratings as evidence: each with its rater, the version that it rated, and whatever rules it out."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from _pawl_core import CONSOLE_USER, NO_PLAYBOOK, PLAYGROUND_PREFIX
from _pawl_store.db.base import Parameters, Queries, flagged
from _pawl_store.feedback.quarantines import COVERS
from _pawl_store.log.sampling import TimeSpan, in_sample

# SQL for `Feedback.approval`.
APPROVAL = """coalesce(
    feedback.score, case rating when 'up' then 1 when 'down' then 0 end, case when correction != 'null' then 0 end, tone
)"""
# Feedback that gives a right reply: its rater's own, or one that was written from their comment.
IS_CORRECTED = "(correction != 'null' or retry != 'null')"
# The learner infers these. A rating that was posted for the same target overrules them.
_INFERRED_SIGNALS = ("regenerated", "next_message", "tool_error")

# A query for an agent's latest ratings scans at most this many rows of feedback, across all agents.
MAX_SCANNED_RATINGS = 200_000
# A version is trained to please its judges, so only users decide whether it is better.
_FROM_USERS = "source in ('user', 'implicit')"
# The console's reviewers pick hard cases, so their ratings do not show how a version does on its traffic.
_NOT_REVIEWED = f"""(
    coalesce(feedback."user", '') != '{CONSOLE_USER}'
    or substr(conversation, 1, {len(PLAYGROUND_PREFIX)}) = '{PLAYGROUND_PREFIX}'
)"""
# Asking again suggests that a reply was bad, unless the user then went back to it.
_REGENERATED_BUT_CHOSEN = """(
    coalesce(signal, '') = 'regenerated'
    and exists (select 1 from feedback as pair where pair.interaction = feedback.interaction and pair.target = 'pair')
)"""
_COLUMNS = f"""
    feedback.interaction, feedback.created, feedback.key, coalesce(feedback."user", interactions."user") as "user",
    conversation, interactions.version, interactions.revision, pinned, outage,
    (select min(rule.id) from quarantines as rule where {COVERS}) as quarantine,
    (
        select min(rule.version) from set_aside join quarantines as rule on rule.id = quarantine
        where set_aside.interaction = feedback.interaction
    ) as taught_to,
    serial, source, signal, target, part, coalesce(playbook, '{NO_PLAYBOOK}') as playbook
"""


@dataclass(frozen=True)
class Rating:
    interaction: str
    created: float
    key: str
    # A rating that names nobody is taken to come from the conversation's user.
    user: str | None
    approval: float
    conversation: str
    version: str
    revision: str
    pinned: bool
    outage: bool
    quarantine: str | None
    # A version that was trained on it, and then rolled back.
    taught_to: str | None
    serial: int = 0
    source: str = "user"
    signal: str | None = None
    target: str = "interaction"
    part: str = ""
    playbook: str = NO_PLAYBOOK

    @property
    def is_posted(self) -> bool:
        """Whether a person gave it, and it was neither inferred nor a judge's."""
        return self.source != "judge" and self.signal not in _INFERRED_SIGNALS

    @property
    def rank(self) -> int:
        """Only a target's highest-ranked ratings count: posted ones, then inferred ones, then a judge's."""
        return 2 if self.is_posted else 0 if self.source == "judge" else 1

    @property
    def rater(self) -> tuple[str, str | None, str | None]:
        """Identifies the rater. Where an app names no users, each conversation counts as one rater."""
        return self.key, self.user, None if self.user else self.conversation


class RatingLog(Queries):
    def of(self, interaction_id: str) -> list[Rating]:
        return self._find("feedback cross join interactions", "feedback.interaction = ?", [interaction_id])

    def preferences(self, interaction_id: str) -> list[Rating]:
        """Returns the pairs in which the reply was chosen, with the other's id as `part`. No other query has them."""
        condition = "feedback.interaction = ? and target = 'pair'"
        return self._find("feedback cross join interactions", condition, [interaction_id], approval="0.5")

    def in_canary(self, canary_id: str) -> list[Rating]:
        return self._find("interactions cross join feedback", f"canary = ? and {_FROM_USERS}", [canary_id])

    def latest(self, agent: str, limit: int) -> list[Rating]:
        recent = "serial > (select max(serial) from feedback) - ? order by serial desc limit ?"
        condition = f"agent = ? and {_FROM_USERS} and {recent}"
        return self._find("feedback cross join interactions", condition, [agent, MAX_SCANNED_RATINGS, limit])

    def posted(self, agent: str, limit: int) -> list[Rating]:
        """Returns what users posted of single replies, latest first. A bare comment counts as a thumbs-down."""
        recent = "serial > (select max(serial) from feedback) - ? order by serial desc limit ?"
        condition = f"agent = ? and source = 'user' and target not in ('pair', 'conversation') and {recent}"
        parameters = [agent, MAX_SCANNED_RATINGS, limit]
        return self._find("feedback cross join interactions", condition, parameters, f"coalesce({APPROVAL}, 0)")

    def by_people(self, agent: str, limit: int) -> list[Rating]:
        """Returns the latest posted and imported ratings, and outcomes. A bare comment counts as a thumbs-down."""
        recent = "serial > (select max(serial) from feedback) - ? order by serial desc limit ?"
        condition = "agent = ? and (source in ('user', 'import') or signal = 'outcome') and target != 'pair'"
        parameters, approval = [agent, MAX_SCANNED_RATINGS, limit], f"coalesce({APPROVAL}, 0)"
        return self._find("feedback cross join interactions", f"{condition} and {recent}", parameters, approval)

    def by_serial(self, serials: Collection[int]) -> list[Rating]:
        condition = f"serial in ({', '.join('?' * len(serials)) or 'null'})"
        return self._find("feedback cross join interactions", condition, list(serials), f"coalesce({APPROVAL}, 0)")

    def in_playbook_canary(self, canary_id: str, playbook: str) -> list[Rating]:
        condition = f"playbook_canary = ? and coalesce(playbook, '{NO_PLAYBOOK}') = ? and {_FROM_USERS}"
        return self._find("interactions cross join feedback", condition, [canary_id, playbook])

    def of_playbook(self, agent: str, playbook: str, span: TimeSpan, limit: int) -> list[Rating]:
        """Returns users' latest ratings of the span's replies that had this playbook."""
        within, bounds = span.sql_filter("feedback.interaction")
        condition = f"""
            agent = ? and coalesce(playbook, '{NO_PLAYBOOK}') = ? and {within} and {_FROM_USERS} and {_NOT_REVIEWED}
            order by serial desc limit ?
        """
        return self._find("feedback cross join interactions", condition, [agent, playbook, *bounds, limit])

    def count_by_version(self, agent: str, span: TimeSpan) -> dict[tuple[str, str | None], int]:
        """Counts users' ratings of the replies in the span, by version and canary."""
        within, bounds = span.sql_filter("feedback.interaction")
        sql = f"""
            select version, canary, count(*) as count from feedback cross join interactions
            where id = interaction and agent = ? and {within} and {_FROM_USERS} and {_NOT_REVIEWED}
            and {APPROVAL} is not null group by version, canary
        """
        return {(row["version"], row["canary"]): row["count"] for row in self._db.rows(sql, [agent, *bounds])}

    def sample(
        self, agent: str, span: TimeSpan, shares: Mapping[str, float], canaries: Collection[str]
    ) -> list[Rating]:
        """Returns those ratings for a random share of each version's replies, only in `canaries` if any are given."""
        if not shares:
            return []
        (within, bounds), (sampled, values) = (
            span.sql_filter("feedback.interaction"),
            in_sample("feedback.interaction", shares),
        )
        condition = f"agent = ? and {within} and {sampled} and {_FROM_USERS} and {_NOT_REVIEWED}"
        if not canaries:
            return self._find("feedback cross join interactions", condition, [agent, *bounds, *values])
        condition += f" and canary in ({', '.join('?' * len(canaries))})"
        return self._find("interactions cross join feedback", condition, [agent, *bounds, *values, *canaries])

    def rated_by_people(self, agent: str, span: TimeSpan, version: str | None, limit: int) -> list[str]:
        """Returns the ids of the span's replies that have the latest posted or imported feedback."""
        within, bounds = span.sql_filter("feedback.interaction")
        sql = f"""
            select interaction from feedback cross join interactions
            where id = interaction and agent = ? and {within} and version = coalesce(?, version)
            and (source in ('user', 'import') or signal = 'outcome') order by serial desc limit ?
        """
        return sorted({row["interaction"] for row in self._db.rows(sql, [agent, *bounds, version, limit])})

    def behind_lessons(self, agent: str, since: float) -> list[Rating]:
        """Returns the ratings behind the lessons changed since then. A bare comment counts as a thumbs-down."""
        condition = "serial in (select feedback from lessons where agent = ? and changed >= ?)"
        return self._find("feedback cross join interactions", condition, [agent, since], f"coalesce({APPROVAL}, 0)")

    def _find(self, tables: str, condition: str, parameters: Parameters, approval: str = APPROVAL) -> list[Rating]:
        """The order of `tables` matters: SQLite starts from the first table of a cross join."""
        sql = f"""
            select {_COLUMNS}, {approval} as approval from {tables}
            where interactions.id = feedback.interaction and {approval} is not null and not {_REGENERATED_BUT_CHOSEN}
            and {condition}
        """
        return [Rating(**flagged(row, "pinned", "outage")) for row in self._db.rows(sql, parameters)]
