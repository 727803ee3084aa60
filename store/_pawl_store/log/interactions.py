"""The log of interactions and their steps."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import orjson

from _pawl_core import Interaction, Json, ResponseItems, Step, ToolResult, text_of, without_lessons
from _pawl_store.db.base import LOG, Database, by_age, decoded, flagged
from _pawl_store.log.images import ImageReader, release_images
from _pawl_store.log.prefix_chains import Chains, NewLinks, unpack
from _pawl_store.log.quotes import Quotes
from _pawl_store.log.rows import LogEntry, Rows
from _pawl_store.privacy.subjects import Subjects, Tenant, with_tenant

# Their rows are deleted with the interaction that they name.
_TABLES_BY_INTERACTION = (
    *("steps", "responses", "message_hashes", "feedback", "outcomes", "set_aside", "heard", "judgements"),
    *("lesson_uses", "frozen", "teacher_replies", "shadow_pairs", "marked_requests", "written_tasks"),
)


@dataclass(frozen=True)
class InteractionSummary:
    """An interaction in brief: the last message that it was sent, and what the agent did."""

    request: str
    # Each tool call's name and arguments.
    calls: list[tuple[str, str]]
    answer: str


class InteractionLog:
    def __init__(self, db: Database, subjects: Subjects) -> None:
        self._db = db
        self._subjects = subjects
        self._chains = Chains(db)
        self._quotes = Quotes(db, subjects)

    def add(self, interaction: Interaction, items: ResponseItems | None = None) -> None:
        self.add_many([(interaction, items)])

    def add_many(self, entries: Sequence[LogEntry]) -> None:
        """Logs them, except any erased while in flight. Each takes its idempotency key from any earlier holder."""
        rows = Rows(entries)
        with self._db.transaction(sharing=LOG):
            erased = self.erased_meanwhile([interaction for interaction, _ in entries])
            present = self._db.rows_in("select id from lessons where id in ({})", rows.lessons)
            lost = rows.lessons - {row["id"] for row in present}
            if erased or lost:
                kept = [(each, items) for each, items in entries if each.id not in erased]
                rows = Rows([(_without_erased_lessons(each, lost), items) for each, items in kept])
            for key in sorted(rows.idempotency_keys):
                with self._db.transaction(key):
                    self._db.write("update interactions set idempotency_key = null where idempotency_key = ?", [key])
            rows.save(self._db)
            self._quotes.record(each for each, _ in entries if each.id not in erased)

    def delete(self, ids: Collection[str]) -> int:
        """Deletes interactions with their steps, feedback and unshared links. The caller must hold the lock LOG."""
        db = self._db
        self.erase_lessons_from(ids)
        # A conversation that opted out stays so, though the turn that said it is gone.
        sql = """
            select agent, key, "user", conversation from interactions
            where id in ({}) and opted_out and not background and conversation != id
        """
        opted_out = [[self._subjects.conversation(**row)] for row in db.rows_in(sql, ids)]
        db.write_many("insert into opt_outs values (?) on conflict do nothing", opted_out)
        tips = db.rows_in("select messages from interactions where id in ({})", ids)
        tips += db.rows_in("select messages, tools, prompt_token_ids from steps where interaction in ({})", ids)
        tips += db.rows_in("select settings, items from responses where interaction in ({})", ids)
        for table in _TABLES_BY_INTERACTION:
            db.write_in(f"delete from {table} where interaction in ({{}})", ids)
        db.write_in("delete from feedback where target = 'pair' and part in ({})", ids)
        count = db.write_in("delete from interactions where id in ({})", ids)
        self._chains.release(tip for row in tips for tip in row.values())
        release_images(db, [each.encode() for each in ids])
        return count

    def erase_lessons_from(self, interactions: Collection[str]) -> None:
        rows = self._db.rows_in("select id from lessons where interaction in ({})", interactions)
        rows += self._db.rows_in("select lesson as id from lesson_sources where interaction in ({})", interactions)
        self.erase_lessons({row["id"] for row in rows})

    def unfounded_lessons(self) -> set[str]:
        """Returns the ids of the playbooks' items that were drawn from feedback which is gone."""
        sql = """
            select lesson from lesson_sources
            where not exists (select 1 from feedback where serial = lesson_sources.feedback)
        """
        return {row["lesson"] for row in self._db.rows(sql)}

    def erase_unfounded_lessons(self) -> None:
        self.erase_lessons(self.unfounded_lessons())

    def erase_lessons(self, ids: Collection[str]) -> None:
        """Deletes lessons, also from every logged prompt that carried them. The caller must hold the lock LOG."""
        db = self._db
        carriers = db.rows_in("select distinct interaction from lesson_uses where lesson in ({})", ids)
        for carrier in (row["interaction"] for row in carriers):
            sql = "select number, messages, prompt_token_ids from steps where interaction = ? and lessons != '[]'"
            images = ImageReader(db)
            for step in db.rows(sql, [carrier]):
                tip = (links := NewLinks()).objects(without_lessons(self._chains.get_objects(step["messages"], images)))
                links.save(db)
                changes = "messages = ?, prompt_token_ids = null, lessons = '[]'"
                db.write(
                    f"update steps set {changes} where interaction = ? and number = ?", [tip, carrier, step["number"]]
                )
                self._chains.release([step["messages"], step["prompt_token_ids"]])
            db.write("delete from lesson_uses where interaction = ?", [carrier])
        db.write_in("delete from lessons where id in ({})", ids)
        db.write_in("delete from lesson_sources where lesson in ({})", ids)

    def get(self, interaction_id: str, *, images: bool = True) -> Interaction | None:
        """Without `images`, none is read, and each one's URL is its name: `pawl-image:HASH`."""
        return self._one("id", interaction_id, ImageReader(self._db) if images else None)

    def key_of(self, interaction_id: str) -> str | None:
        rows = self._db.rows("select key from interactions where id = ?", [interaction_id])
        return next((row["key"] for row in rows), None)

    def by_idempotency_key(self, key: str) -> Interaction | None:
        return self._one("idempotency_key", key, None)

    def other_choices(self, first_id: str) -> list[Interaction]:
        rows = self._db.rows("select id from interactions where choice_of = ? order by id", [first_id])
        return [choice for row in rows if (choice := self.get(row["id"], images=False))]

    def with_external_id(self, external_id: str, key: str | None) -> list[Json]:
        """Returns the id and the owner of each match, latest first. A `key` of None matches every key."""
        sql = 'select id, agent, key, "user", caller from interactions where external_id = ? and key = coalesce(?, key)'
        return self._db.rows(f"{sql} order by created desc", [external_id, key])

    def conversation(self, name: str, key: str | None) -> list[Json]:
        """Returns the id and the owner of each completed turn, earliest first. `name` may be any turn's id."""
        sql = f"""
            with named as (
                select conversation from interactions where id = :name union select cast(:name as text)
            ), part as (
                select id from interactions where conversation != id and conversation in (select * from named)
                union select * from named
            )
            select id, key, agent, "user", caller from interactions where id in (select * from part)
            and key = coalesce(:key, key) and status = 'completed' and choice_of is null and not background
            order by {by_age("id")}
        """
        parts = self._db.rows(sql, {"name": name, "key": key})
        if not (own := next((part for part in parts if part["id"] == name), None)):
            return parts
        # A user may sign in half way.
        owners = [owner_of(own), *(owner_of(own | {"user": None, "caller": each}) for each in (own["caller"], None))]
        return [part for part in parts if owner_of(part) in (owners if own["user"] else owners[:1])]

    def items(self, interaction_id: str, key: str | None) -> ResponseItems | None:
        sql = 'select responses.*, "user" from responses join interactions on id = interaction'
        for row in self._db.rows(f"{sql} where id = ? and key = coalesce(?, key)", [interaction_id, key]):
            (settings,) = self._chains.get_objects(row["settings"], images := ImageReader(self._db))
            items = self._chains.get_objects(row["items"], images)
            inputs = len(items) - row["outputs"]
            return ResponseItems(settings, items[:inputs], items[inputs:], row["user"])
        return None

    def image(self, name: str) -> str | None:
        """Returns the `data:` URL of `pawl-image:HASH`."""
        url = ImageReader(self._db).url(name)
        return None if url == name else url

    def gists(self, ids: Collection[str]) -> dict[str, InteractionSummary]:
        sql = """
            select id, data, content, tool_calls from interactions
            join links on hash = interactions.messages join steps on interaction = id
            where id in ({}) and purpose = 'act' order by number
        """
        gists: dict[str, InteractionSummary] = {}
        for row in self._db.rows_in(sql, ids):
            calls = [
                (call["function"]["name"], call["function"]["arguments"]) for call in orjson.loads(row["tool_calls"])
            ]
            earlier = gists[row["id"]].calls if row["id"] in gists else []
            gists[row["id"]] = InteractionSummary(text_of(orjson.loads(row["data"])), earlier + calls, row["content"])
        return gists

    def erased_meanwhile(self, interactions: Sequence[Interaction]) -> set[str]:
        subjects = {
            each.id: [with_tenant(subject, wider) for wider in Tenant(each.agent, each.key).enclosing()]
            for each in interactions
            if (subject := each.user and self._subjects.user(each.user))
        }
        rows = self._db.rows_in("select * from forgotten where subject in ({})", set().union(*subjects.values()))
        # An erasure dated in the future was done before the clock stepped back, and so before these requests began.
        forgotten = {row["subject"]: row["at"] for row in rows if row["at"] <= self._db.now()}
        parents = {each.parent for each in interactions if each.parent}
        rows = self._db.rows_in("select interaction from erased where interaction in ({}) and whole", parents)
        gone = {row["interaction"] for row in rows}
        return {
            each.id
            for each in interactions
            if each.parent in gone or any(forgotten.get(own, -1) >= each.created for own in subjects.get(each.id, ()))
        }

    def _one(self, column: str, value: str, images: ImageReader | None) -> Interaction | None:
        for row in self._db.rows(f"select * from interactions where {column} = ?", [value]):
            steps = self._db.rows("select * from steps where interaction = ? order by number", [row["id"]])
            row["messages"] = self._chains.get_objects(row["messages"], images)
            row["steps"] = [self._step(step, images) for step in steps]
            del row["outage"], row["faulty"], row["tokens"]
            row = decoded(row, "metadata", "reply") | {"approved": read_results(row["approved"], images)}
            return Interaction(**flagged(row, "pinned", "opted_out", "stored", "background"))
        return None

    def _step(self, row: Json, images: ImageReader | None) -> Step:
        del row["interaction"], row["number"]
        unpacked: Json = {
            "constrained": bool(row["constrained"]),
            "messages": self._chains.get_objects(row["messages"], images),
            "tools": self._chains.get_objects(row["tools"], images),
            "prompt_token_ids": self._chains.get_tokens(row["prompt_token_ids"]),
            "token_ids": unpack("I", row["token_ids"]),
            "logprobs": unpack("f", row["logprobs"]),
            "tool_results": read_results(row["tool_results"], images),
            "hosted": orjson.loads(row["hosted"] or "{}"),
        }
        return Step(**decoded(row, "sampling", "usage", "tool_calls", "lessons") | unpacked)


def owner_of(row: Json) -> tuple[str | None, ...]:
    """Forwarded headers tell apart only those with no `user`, since a user's token may be renewed."""
    return row["key"], row["agent"], row["user"], None if row["user"] else row["caller"]


def _without_erased_lessons(interaction: Interaction, lost: set[str]) -> Interaction:
    if lost.isdisjoint(lesson for step in interaction.steps for lesson in step.lessons):
        return interaction
    steps = [
        replace(step, messages=step.own_messages, prompt_token_ids=[], lessons=[]) if step.lessons else step
        for step in interaction.steps
    ]
    return replace(interaction, steps=steps)


def read_results(column: str, images: ImageReader | None = None) -> list[ToolResult]:
    results = [ToolResult(**result) for result in orjson.loads(column)]
    return [replace(each, images=list(map(images.url, each.images))) if images else each for each in results]
