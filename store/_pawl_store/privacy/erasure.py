"""Deletes users' content, and marks the versions that learned from it."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from _pawl_core import ApiError
from _pawl_store.db.base import CONTROL, LOG, Database, Parameters, by_age
from _pawl_store.feedback.feedback import withdraw_feedback
from _pawl_store.feedback.raters import Raters
from _pawl_store.log.claims import Claims
from _pawl_store.log.interactions import InteractionLog, owner_of
from _pawl_store.log.quotes import Quotes
from _pawl_store.privacy.ledger import Kind, Ledger
from _pawl_store.privacy.subjects import EVERYWHERE, Subjects, Tenant, split_scoped, with_tenant
from _pawl_store.versions.lineage import Lineage

# How many interactions one transaction deletes. It blocks logging meanwhile.
_BATCH = 200
_TURN = 'id, parent, created, conversation, messages, agent, key, "user", caller'


class Erasure:
    """A version is marked in the transaction that deletes its data, so an erasure that is cut short can be repeated."""

    def __init__(
        self,
        db: Database,
        subjects: Subjects,
        log: InteractionLog,
        lineage: Lineage,
        raters: Raters,
        claims: Claims,
        ledger: Ledger,
    ) -> None:
        self._claims = claims
        self._ledger = ledger
        self._db = db
        self._subjects = subjects
        self._log = log
        self._lineage = lineage
        self._raters = raters
        self._quotes = Quotes(db, subjects)

    def forget_user(self, user: str, tenant: Tenant, deadline: float) -> Counter[str]:
        """Erases a user's interactions, and their ratings of anyone's."""
        with self._in_ledger("user", with_tenant(self._subjects.user(user), tenant)):
            counts = self._forget_user(user, tenant, deadline)
        self._db.scrub()
        return counts

    def forget_interaction(self, interaction_id: str, deadline: float) -> Counter[str]:
        """Erases it with its request's other choices and the rest of its conversation, whose prompts contain it."""
        if not self._is_known(interaction_id):
            raise ApiError(404, "No finished interaction has this id.", code="not_found")
        with self._in_ledger("interaction", interaction_id):
            counts = self._forget_interaction(interaction_id, deadline)
        self._db.scrub()
        return counts

    def delete(self, interaction_id: str, deadline: float) -> int:
        """Erases only this interaction, and does not scrub, since a client may ask for this after every request.

        Returns how many later turns stay. Their prompts hold it, so they are opted out of training and exports.
        """
        with self._in_ledger("deleted", interaction_id):
            return self._delete(interaction_id, deadline)

    def repeat(self, entries: Collection[tuple[Kind, str]], deadline: float) -> None:
        """Does the erasures among the ledger's entries again, in a store that was copied before them."""
        tables = ("interactions", "feedback", "lessons", "agreement")
        named = " union ".join(f'select "user" from {table} where "user" is not null' for table in tables)
        named += " union select name from standings where kind = 'user' and name is not null"
        scoped = [split_scoped(fact) for kind, fact in entries if kind == "user"]
        users = {self._subjects.user(user): user for user in self._ids(named)} if scoped else {}
        for subject, tenant in scoped:
            if subject in users:
                self._forget_user(users[subject], tenant, deadline)
        for kind, fact in entries:
            if kind == "user":
                self._forget_subject(fact, deadline)
            elif kind == "interaction":
                self._forget_interaction(fact, deadline)
            elif kind == "deleted":
                self._delete(fact, deadline)
        self._claims.drop_needless_drafts()
        self._db.scrub()

    def expire(self, before: float) -> int:
        """Deletes old interactions. Versions stay, and keep a hash of each user in their data for later erasures."""
        count = 0
        oldest = f"select id, created from interactions order by {by_age('id')} limit ?"
        while ids := {row["id"] for row in self._db.rows(oldest, [_BATCH]) if row["created"] < before}:
            with self._exclusively():
                self._db.write_many(
                    "insert into expired values (?, ?) on conflict do nothing", self._users_trained_on(ids)
                )
                count += self._log.delete(ids)
        orphans = "created < ? and run is null and not exists (select 1 from interactions where id = interaction)"
        self._db.write(f"delete from feedback where {orphans}", [before])
        return count

    def is_scrubbing(self) -> bool:
        return self._db.unscrubbed_since() is not None

    def finish_scrubbing(self, quiet_seconds: float, within: float) -> None:
        """Does a full scrub that is due, after `quiet_seconds` without requests or `within` seconds of the erasure."""
        if (since := self._db.unscrubbed_since()) is None:
            return
        latest = self._db.rows(f"select created from interactions order by {by_age('id')} desc limit 1")
        if self._db.now() >= min(since + within, max([since, *(row["created"] for row in latest)]) + quiet_seconds):
            self._db.scrub(full=True)

    def since(self, moment: float) -> list[tuple[Kind, str]]:
        """Returns the erasures since that time, as ledger entries."""
        users = self._ids("select subject from forgotten where at >= ?", [moment])
        interactions = self._ids("select interaction from erased where at >= ? and whole", [moment])
        return [*(("user", each) for each in users), *(("deleted", each) for each in interactions)]

    def is_erased(self, interaction_id: str) -> bool:
        return bool(self._db.rows("select 1 from erased where interaction = ? and whole", [interaction_id]))

    def latest(self) -> float | None:
        at: float | None = self._db.rows("select max(at) as at from erased")[0]["at"]
        return at

    def touched(self, interactions: Collection[str], since: float) -> bool:
        """Returns whether any of them is gone, or has lost a rating since then."""
        present = self._db.rows_in("select id from interactions where id in ({})", interactions)
        erased = self._db.rows_in("select at from erased where interaction in ({})", interactions)
        return len(present) < len(interactions) or any(row["at"] >= since for row in erased)

    @contextmanager
    def _in_ledger(self, kind: Kind, fact: str) -> Iterator[None]:
        """Adds an erasure to the ledger before it runs, and again afterwards for any backup that began meanwhile."""
        self._ledger.add(kind, fact)
        yield
        self._claims.drop_needless_drafts()
        self._ledger.add(kind, fact)

    def _is_known(self, interaction_id: str) -> bool:
        sql = """
            select id from interactions where id = :id union select interaction from erased where interaction = :id
            union select interaction from trained_on where interaction = :id
        """
        return bool(self._db.rows(sql, {"id": interaction_id}))

    def _forget_subject(self, scoped: str, deadline: float) -> None:
        """Records the erasure and marks the user's expired data, which has no key and so is matched by agent."""
        subject, tenant = split_scoped(scoped)
        sql = """
            select interaction from expired where subject = :subject and (cast(:agent as text) is null or exists (
                select 1 from trained_on where trained_on.interaction = expired.interaction and agent = :agent
            ))
        """
        with self._exclusively():
            self._db.insert("forgotten", {"subject": scoped, "at": self._db.now()}, replacing="subject")
            self._mark_erased(self._ids(sql, {"subject": subject, "agent": tenant.agent}), deadline, whole=False)
            if tenant == EVERYWHERE:
                self._db.write("delete from expired where subject = ?", [subject])

    def _forget_user(self, user: str, tenant: Tenant, deadline: float) -> Counter[str]:
        counts, named = Counter[str](), {"user": user} | tenant._asdict()
        requested = f"""select id from interactions where "user" = :user and {tenant.sql_filter("agent", "key")}"""
        # A reply can be rated before it is logged, and a lesson outlives its feedback. In doubt, they go.
        rated = f"""
            from feedback left join interactions on id = interaction
            where feedback."user" = :user and {tenant.sql_filter("coalesce(agent, :agent, '')", "feedback.key")}
        """
        lessons = f"""
            select id from lessons left join feedback on serial = lessons.feedback where lessons."user" = :user
            and {tenant.sql_filter("coalesce(nullif(agent, ''), :agent, '')", "coalesce(key, :key, '')")}
        """
        with self._exclusively():
            self._forget_subject(with_tenant(self._subjects.user(user), tenant), deadline)
            self._raters.forget(user, tenant)
            self._log.erase_lessons(self._ids(lessons, named))
        while own := self._ids(f"{requested} limit {_BATCH}", named):
            counts += self._erase(own, deadline)
        while rows := self._db.rows(f"select serial, interaction {rated} limit {_BATCH}", named):
            ratings = {row["serial"]: row["interaction"] for row in rows}
            with self._exclusively():
                self._mark_erased(set(ratings.values()), deadline, whole=False)
                counts["ratings"] += withdraw_feedback(self._db, ratings)
        with self._exclusively():
            self._log.erase_unfounded_lessons()
        return counts

    def _forget_interaction(self, interaction_id: str, deadline: float) -> Counter[str]:
        choices = """
            with request as (select coalesce(choice_of, id) as id from interactions where id = ?)
            select id from request
            union select other.id from request join interactions as other on choice_of = request.id
        """
        with self._exclusively():
            ids = {interaction_id} | self._ids(choices, [interaction_id])
            if len(ids) == 1 and not self._db.rows("select 1 from interactions where id = ?", [interaction_id]):
                # It has been deleted or has expired, and the turns that continued it may not have.
                ids |= self._ids("select id from interactions where parent = ?", [interaction_id])
            return self._erase(self._with_later_turns(ids), deadline)

    def _delete(self, interaction_id: str, deadline: float) -> int:
        with self._exclusively():
            later = self._with_later_turns({interaction_id}) - {interaction_id}
            self._db.write_in("update interactions set opted_out = true where id in ({})", later)
            self._log.erase_lessons_from(later)
            self._mark_erased(later, deadline, whole=False)
            self._erase({interaction_id}, deadline)
        return len(later)

    def _with_later_turns(self, ids: set[str]) -> set[str]:
        """Adds the turns whose prompts may contain theirs, also where a client has changed the history on the way."""
        found: set[str] = set()
        while ids:
            turns = ids.union(*map(self._rest_of_conversation, ids)) - found
            found |= turns
            ids = set().union(*map(self._quotes.quoting, turns)) - found
        return found

    def _rest_of_conversation(self, interaction_id: str) -> set[str]:
        """Returns the turns whose prompts may contain it, leaving out branches that are known to fork before it."""
        if not (found := self._db.rows(f"select {_TURN} from interactions where id = ?", [interaction_id])):
            return set()
        own, held = found[0], {interaction_id}
        sql = f"select {_TURN} from interactions where conversation != id and conversation = ? order by created"
        turns = self._db.rows(sql, [own["conversation"]])
        known = {own["conversation"], *(each["id"] for each in turns)}
        for each in turns:
            is_same_caller = owner_of(each) == owner_of(own)
            is_unlinked_and_later = each["parent"] not in known and each["created"] >= own["created"]
            is_another_try = (each["parent"], each["messages"]) == (own["parent"], own["messages"])
            if each["parent"] in held or (is_same_caller and (is_unlinked_and_later or is_another_try)):
                held.add(each["id"])
        return held - {interaction_id}

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        with self._db.transaction(CONTROL), self._db.transaction(LOG):
            yield

    def _erase(self, ids: set[str], deadline: float) -> Counter[str]:
        with self._exclusively():
            self._mark_erased(ids, deadline, whole=True)
            ratings = len(self._db.rows_in("select 1 from feedback where interaction in ({})", ids))
            return Counter(interactions=self._log.delete(ids), ratings=ratings)

    def _mark_erased(self, ids: set[str], deadline: float, *, whole: bool) -> None:
        """Gives the versions trained on them a deadline. `whole` is False where the interaction itself stays."""
        now = self._db.now()
        self._db.write_many(
            """insert into erased values (?, ?, ?)
            on conflict (interaction) do update set at = excluded.at, whole = erased.whole or excluded.whole""",
            [(each, now, whole) for each in ids],
        )
        self._db.write_in("delete from written_tasks where interaction in ({})", ids)
        self._lineage.taint(ids, deadline)

    def _users_trained_on(self, ids: set[str]) -> set[tuple[str, str]]:
        trained = self._db.rows_in("select distinct interaction from trained_on where interaction in ({})", ids)
        ids = {row["interaction"] for row in trained}
        rows = self._db.rows_in('select "user", id as interaction from interactions where id in ({})', ids)
        rows += self._db.rows_in('select "user", interaction from feedback where interaction in ({})', ids)
        rejected = """select "user", part as interaction from feedback where target = 'pair' and part in ({})"""
        rows += self._db.rows_in(rejected, ids)
        return {(self._subjects.user(row["user"]), row["interaction"]) for row in rows if row["user"]}

    def _ids(self, sql: str, parameters: Parameters = ()) -> set[str]:
        return {value for row in self._db.rows(sql, parameters) for value in row.values()}
