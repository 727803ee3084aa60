"""Raters' standings (trusted or blocked, set by the operator) and agreement (measured by the learner)."""

from collections.abc import Iterable
from functools import partial
from typing import Literal

from _pawl_core import CONSOLE_USER, ApiError, Feedback, Json
from _pawl_core.config import Config
from _pawl_store.db.base import CONTROL, Database, by_age
from _pawl_store.feedback.judges import Judgements
from _pawl_store.feedback.ratings import MAX_SCANNED_RATINGS
from _pawl_store.feedback.trust import Agreement, Standing, Trust
from _pawl_store.privacy.ledger import Ledger
from _pawl_store.privacy.subjects import EVERYWHERE, Subjects, Tenant, split_scoped, with_tenant


class Raters:
    def __init__(
        self, db: Database, config: Config, subjects: Subjects, judgements: Judgements, ledger: Ledger
    ) -> None:
        self._ledger = ledger
        self._db = db
        self._config = config
        self._judgements = judgements
        self._subjects = subjects

    def trust(self, agent: str) -> Trust:
        standings = {row["subject"]: row["standing"] for row in self._db.rows("select * from standings")}
        signals = self._config.agents[agent].signals if agent in self._config.agents else None
        trusted_judges = partial(self._judgements.trusted, agent)
        return Trust(self._subjects, standings, self.agreement(agent), signals, trusted_judges, agent)

    def agreement(self, agent: str) -> list[Agreement]:
        sql = 'select key, "user", ratings, weight from agreement where agent = ? order by weight, ratings desc'
        return [Agreement(**row) for row in self._db.rows(sql, [agent])]

    def set_agreement(self, agent: str, raters: Iterable[Agreement], read_at: float) -> None:
        """A user who has been forgotten since `read_at` is left out."""
        rows = [(agent, self._subjects.user(r.user or ""), r.key, r.user, r.ratings, r.weight) for r in raters]
        with self._db.transaction(CONTROL):
            forgotten = self._db.rows("select subject from forgotten where at >= ?", [read_at])
            gone = {split_scoped(row["subject"])[0] for row in forgotten}
            self._db.write("delete from agreement where agent = ?", [agent])
            kept = [row for row in rows if row[1] not in gone]
            self._db.write_many("insert into agreement values (?, ?, ?, ?, ?, ?)", kept)

    def may_be_trusted(self, feedback: Feedback) -> bool:
        """Feedback with no user may come from any trusted rater, since its interaction may not be logged yet."""
        subjects = [self._subjects.user(feedback.user)] if feedback.user else []
        sql = "select 1 from standings where standing = 'trusted'" + " and substr(subject, 1, 32) = ?" * len(subjects)
        return bool(self._db.rows(f"{sql} limit 1", subjects))

    def is_known(self, user: str) -> bool:
        tables = ("interactions", "feedback")
        return any(self._db.rows(f'select 1 from {table} where "user" = ? limit 1', [user]) for table in tables)

    def has_several_users(self, agent: str) -> bool:
        """Looks at the agent's latest requests, where all without a user count as one, and its latest named raters."""
        requesters = f"""
            select "user", case when "user" is not null then key end as key from interactions
            where agent = :agent and key != 'import' order by {by_age("id")} desc limit 10000
        """
        raters = """
            select feedback."user", feedback.key from feedback cross join interactions
            where id = interaction and agent = :agent and source = 'user' and feedback."user" != :console
            and serial > (select max(serial) from feedback) - :searched
        """
        values = {"agent": agent, "console": CONSOLE_USER, "searched": MAX_SCANNED_RATINGS}
        distinct = (f"select distinct * from ({each}) as latest limit 2" for each in (requesters, raters))
        return any(len(self._db.rows(sql, values)) > 1 for sql in distinct)

    def tenants_of(self, user: str) -> list[Tenant]:
        """Returns each agent and key under which a user of that name has sent a request or a rating."""
        sql = """
            select agent, key from interactions where "user" = :user
            union select agent, feedback.key from feedback cross join interactions
            where feedback."user" = :user and interactions.id = feedback.interaction order by agent, key
        """
        return [Tenant(**row) for row in self._db.rows(sql, {"user": user})]

    def hashed_standings(self) -> list[Json]:
        """Returns every standing by its hashed subject, without names."""
        return self._db.rows("select subject, standing from standings order by subject")

    def standings(self, agent: str | None = None) -> list[Json]:
        """Returns the standings that apply to the agent, or else all, each with any agent or key it is limited to."""
        found = []
        for row in self._db.rows("select * from standings where name is not null order by kind, name, subject"):
            _, tenant = split_scoped(row.pop("subject"))
            if not (agent and tenant.agent) or tenant.agent == agent:
                found.append(row | {name: value for name, value in tenant._asdict().items() if value})
        return found

    def set_standing(
        self, kind: Literal["user", "key"], name: str, standing: Standing, tenant: Tenant = EVERYWHERE
    ) -> None:
        """Sets a rater's standing for a tenant, and drops their standings for narrower tenants."""
        wider = {with_tenant(self._subjects.of(kind, name), each) for each in tenant.enclosing()[1:]}
        if standing == "normal" and wider & {row["subject"] for row in self.hashed_standings()}:
            message = "This rater has a mark that holds more widely. Clear that one, which `pawl raters` lists."
            raise ApiError(409, message, param="standing")
        subject = with_tenant(self._subjects.of(kind, name), tenant)
        self._ledger.add("mark", subject, kind, standing)
        self._set(subject, kind, name, standing)

    def replay_standing(self, subject: str, kind: str, standing: Standing) -> None:
        """Replays a standing from the ledger, which has only hashes. The name is recovered if the store has it."""
        tables = ("interactions", "feedback")
        sql = " union ".join(f'select "{kind}" as name from {table} where "{kind}" is not null' for table in tables)
        names = [row["name"] for row in self._db.rows(f"{sql} union select name from standings where name is not null")]
        self._set(
            subject,
            kind,
            next((n for n in names if self._subjects.of(kind, n) == split_scoped(subject)[0]), None),
            standing,
        )

    def forget(self, user: str, tenant: Tenant) -> None:
        """Deletes a user's agreement and standings. A block stays, without the name, so that erasure cannot lift it."""
        subject = self._subjects.user(user)
        sql = f"delete from agreement where subject = :subject and {tenant.sql_filter('agent', 'key')}"
        self._db.write(sql, {"subject": subject} | tenant._asdict())
        marks = self._standings_within(with_tenant(subject, tenant))
        self._db.write_in("delete from standings where standing != 'blocked' and subject in ({})", marks)
        self._db.write_in("update standings set name = null where subject in ({})", marks)

    def _set(self, subject: str, kind: str, name: str | None, standing: Standing) -> None:
        with self._db.transaction():
            self._db.write_in("delete from standings where subject in ({})", self._standings_within(subject))
            if standing != "normal":
                row = {"subject": subject, "kind": kind, "name": name, "standing": standing}
                self._db.insert("standings", row, replacing="subject")

    def _standings_within(self, scoped: str) -> list[str]:
        subject, tenant = split_scoped(scoped)
        marks = (row["subject"] for row in self.hashed_standings())
        return [
            each for each in marks if split_scoped(each)[0] == subject and tenant in split_scoped(each)[1].enclosing()
        ]
