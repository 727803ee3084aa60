"""A claim marks an unanswered request that has begun to run tools. It stays if the request or its gateway fails."""

from dataclasses import replace

import orjson

from _pawl_core import Interaction, Json, Step, ToolResult, with_image_urls
from _pawl_store.db.base import Database, as_json
from _pawl_store.log.interactions import InteractionLog
from _pawl_store.log.rows import usage_only

_KEPT_SECONDS = 86_400
_ABANDONED = "Its gateway stopped. A call that has no result may still have run."


class Claims:
    """Each claim holds a draft of its interaction, which is logged if the gateway never finishes the request."""

    def __init__(self, db: Database, log: InteractionLog) -> None:
        self._db = db
        self._log = log

    def put(self, digest: str, gateway: str, interaction: Interaction) -> None:
        row = {"interaction": interaction.id, "digest": digest, "gateway": gateway, "draft": _draft_of(interaction)}
        self._db.insert("claims", row | {"created": self._db.now()}, replacing="interaction")

    def expire(self) -> None:
        """It reads the whole table, with Postgres's dead rows, so it is not for a request to call."""
        self._db.write("delete from claims where created < ?", [self._db.now() - _KEPT_SECONDS])

    def latest(self, digest: str) -> Json | None:
        """Returns the latest claim on a request: its `interaction`, and when it was `created` or last renewed."""
        sql = "select interaction, created from claims where digest = ? order by created desc"
        return next(iter(self._db.rows(sql, [digest])), None)

    def release(self, interaction_id: str) -> None:
        self._db.write("delete from claims where interaction = ?", [interaction_id])

    def gateways(self) -> set[str]:
        """Returns the ids of the gateways that have drafts."""
        return {row["gateway"] for row in self._db.rows("select distinct gateway from claims where draft is not null")}

    def log_abandoned(self, gateway: str) -> None:
        with self._db.transaction(gateway):
            self.drop_needless_drafts()
            rows = self._db.rows("select draft from claims where draft is not null and gateway = ?", [gateway])
            self._log.add_many([(_from_draft(row["draft"]), None) for row in rows])
            self._db.write("update claims set draft = null where gateway = ?", [gateway])

    def drop_needless_drafts(self) -> None:
        """Drops the drafts of interactions that have been logged or erased."""
        rows = self._db.rows("""
            select interaction, draft, exists (select 1 from interactions where id = claims.interaction)
                or exists (select 1 from erased where erased.interaction = claims.interaction) as is_settled
            from claims where draft is not null
        """)
        needless = {row["interaction"] for row in rows if row["is_settled"]}
        needless |= self._log.erased_meanwhile([_from_draft(row["draft"]) for row in rows if not row["is_settled"]])
        self._db.write_in("update claims set draft = null where interaction in ({})", needless)


def _draft_of(interaction: Interaction) -> str:
    """Returns it as JSON without prompts, tokens and images, which are large, and of no use once it is aborted."""

    def as_text(results: list[ToolResult]) -> list[ToolResult]:
        return [replace(each, images=[]) for each in results]

    steps = [
        replace(step, messages=[], tools=[], prompt_token_ids=[], token_ids=[], logprobs=[], lessons=[], covers=None)
        for step in interaction.steps
    ]
    draft = replace(
        interaction,
        messages=with_image_urls(interaction.messages, lambda _: ""),
        approved=as_text(interaction.approved),
        steps=[replace(step, tool_results=as_text(step.tool_results)) for step in steps],
        reply={"role": "assistant", "content": ""},
        error=_ABANDONED,
    )
    return as_json(draft if interaction.stored else usage_only(draft))


def _from_draft(draft: str) -> Interaction:
    def results(listed: list[Json]) -> list[ToolResult]:
        return [ToolResult(**each) for each in listed]

    fields = orjson.loads(draft)
    steps = [Step(**step | {"tool_results": results(step["tool_results"])}) for step in fields["steps"]]
    return Interaction(**fields | {"steps": steps, "approved": results(fields["approved"])})
