"""An agent's traffic and ratings over a span of time. Ids begin with their time, so a span is a range of ids."""

from dataclasses import dataclass

from _pawl_core import COMPLETION_PREFIX, CONSOLE_USER, PLAYGROUND_PREFIX, RESPONSE_PREFIX
from _pawl_store.db.base import Queries, by_age
from _pawl_store.feedback.ratings import APPROVAL, MAX_SCANNED_RATINGS

# Latencies and ratings are capped, so that a busy span costs little more than a quiet one.
MAX_TIMED, MAX_RATINGS = 500, 2000

_WITHIN = f"from interactions where agent = ? and {by_age('id')} >= ? and {by_age('id')} < ?"


@dataclass(frozen=True)
class Period:
    requests: int
    # The latencies of its latest requests.
    seconds: list[float]
    failed_share: float | None
    # Users' ratings of its latest replies, whenever they were given.
    approvals: list[float]


class Trends(Queries):
    def first_request(self, agent: str) -> float | None:
        sql = f"select created from interactions where agent = ? order by {by_age('id')} limit 1"
        return next((row["created"] for row in self._db.rows(sql, [agent])), None)

    def last_rating(self, agent: str) -> float | None:
        sql = """
            select feedback.created from feedback cross join interactions
            where id = interaction and agent = ? and source != 'judge'
            and serial > (select max(serial) from feedback) - ? order by serial desc limit 1
        """
        return next((row["created"] for row in self._db.rows(sql, [agent, MAX_SCANNED_RATINGS])), None)

    def period(self, agent: str, start: float, end: float) -> Period:
        span = [agent, *_ids(COMPLETION_PREFIX, start, end)]
        if not (count := self._db.rows(f"select count(*) as count {_WITHIN}", span)[0]["count"]):
            return Period(0, [], None, [])
        latest = self._db.rows(f"select seconds, status {_WITHIN} order by {by_age('id')} desc limit {MAX_TIMED}", span)
        seconds = [row["seconds"] for row in latest if row["status"] == "completed" and row["seconds"]]
        failed = self._db.rows(f"select count(*) as count {_WITHIN} and status = 'failed'", span)[0]["count"] / count
        rated = sorted(
            each for prefix in (COMPLETION_PREFIX, RESPONSE_PREFIX) for each in self._ratings(agent, prefix, start, end)
        )
        return Period(count, seconds, failed, [approval for _, approval in rated[-MAX_RATINGS:]])

    def _ratings(self, agent: str, prefix: str, start: float, end: float) -> list[tuple[float, float]]:
        sql = f"""
            select interactions.created, {APPROVAL} as approval from feedback cross join interactions
            where id = interaction and agent = ? and interaction >= ? and interaction < ?
            and (coalesce(feedback."user", '') != '{CONSOLE_USER}'
                or substr(conversation, 1, {len(PLAYGROUND_PREFIX)}) = '{PLAYGROUND_PREFIX}')
            and source = 'user' and {APPROVAL} is not null order by interaction desc limit {MAX_RATINGS}
        """
        return [(row["created"], row["approval"]) for row in self._db.rows(sql, [agent, *_ids(prefix, start, end)])]


def _ids(prefix: str, *moments: float) -> list[str]:
    return [f"{prefix}{int(max(moment, 0) * 1e6):014x}" for moment in moments]
