"""Stores each agent's versions. `lifecycle.next_state` decides their states, and `Registry.apply` writes them."""

import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import orjson

from _pawl_core import BASE, ApiError, Canary, Json, PawlError, Probe, Version, VersionState
from _pawl_core.chat import RevisionUpdater, revision_of
from _pawl_store.db.base import CONTROL, Database, as_json, decoded, flagged
from _pawl_store.feedback.quarantines import Quarantines
from _pawl_store.privacy.ledger import Ledger
from _pawl_store.versions import lifecycle
from _pawl_store.versions.decisions import DecisionLog

_NO_PROBE = as_json(Probe([], [], [], []))
_ASKED_FOR_PRECISION = 3600
_FOLLOWED_CANARIES = 15


@dataclass(frozen=True)
class AgentState:
    name: str
    revision: str | None = None
    live: str = BASE
    # What the next run starts from: the newest version that was not rejected, unless another has been chosen since.
    head: str = BASE
    versions_made: int = 0
    # The base model on which the agent's ratings were learned.
    base_model: str | None = None
    pinned: bool = False
    paused: bool = False
    # After an erasure: the serial number up to which ratings are being learned again.
    rebuilding: int | None = None
    # The gateway whose prompt and tools `revision` stands for.
    described_by: str | None = None
    # The stored live version is of an earlier base model, whose engine is still listed.
    keeps_old_model: bool = False


class Registry:
    """Works for one base model. Where the stored live version or head belongs to another, it reports `base`."""

    def __init__(
        self, db: Database, base_model: str, decisions: DecisionLog, ledger: Ledger, quarantines: Quarantines
    ) -> None:
        self._db = db
        self._base_model = base_model
        self._decisions = decisions
        self._ledger = ledger
        self._quarantines = quarantines

    def state(self, agent: str) -> AgentState:
        stored = self._stored_state(agent)
        return replace(stored, live=self._or_base(agent, stored.live), head=self._or_base(agent, stored.head))

    def outgoing(self, agent: str) -> Version | None:
        """Returns the version of an earlier base model that serves until one of this model has passed, if one does."""
        state = self._stored_state(agent)
        live = self.version(agent, state.live) if state.keeps_old_model else None
        return live if live and live.base_model != self._base_model else None

    def keep_old_model(self, live: Version, *, is_listed: bool) -> None:
        """Records whether an engine for the live version, which is of an earlier base model, is listed."""
        with self._db.transaction(CONTROL):
            state = self._stored_state(live.agent)
            if state.live != live.name or state.keeps_old_model == is_listed:
                return
            self.update(live.agent, keeps_old_model=is_listed)
            if is_listed:
                reason = f"{live.name} serves on {live.base_model} until a version of {self._base_model} has passed"
                self.hold_traffic(live.agent, reason)
            else:
                reason = f"no engine in engine.urls serves {live.base_model} any more"
            self._decisions.add(live.agent, live.name, "kept" if is_listed else "dropped", reason)

    def version(self, agent: str, name: str) -> Version | None:
        return next(iter(self._find("agent = ? and name = ?", agent, name)), None)

    def servable(self, agent: str, name: str) -> Version | None:
        """Returns the version, or None for `base`. Raises if it cannot be served."""
        if name == BASE:
            return None
        if (version := self.version(agent, name)) is None:
            raise ApiError(404, f"The agent {agent} has no version {name!r}.", code="model_not_found")
        if version.state is VersionState.ERASED:
            raise ApiError(404, f"{agent}@{name} is deleted: it had learned from erased data.", code="model_not_found")
        if version.pruned:
            raise ApiError(
                404, f"{agent}@{name} was deleted for its age (learner.keep_versions).", code="model_not_found"
            )
        if version.base_model != self._base_model:
            raise ApiError(400, f"{agent}@{name} was trained on {version.base_model}, which is not engine.model.")
        return version

    def ask_for(self, agent: str, name: str) -> Version | None:
        """Like `servable`, and records the request so that the version is not pruned."""
        version, now = self.servable(agent, name), time.time()
        if version and (version.asked_for or 0) < now - _ASKED_FOR_PRECISION:
            with self._db.transaction(CONTROL):
                self._db.write("update versions set asked_for = ? where adapter = ?", [now, version.adapter])
                return self.servable(agent, name)
        return version

    def agents(self) -> list[str]:
        return [row["name"] for row in self._db.rows("select name from agents")]

    def with_files(self) -> list[Version]:
        return self._find("state != 'erased' and not pruned")

    def with_files_from(self, agent: str, name: str) -> str:
        """Returns `name`, or its nearest ancestor whose files have not been deleted."""
        while (version := self.version(agent, name)) and not version.has_files:
            name = version.parent
        return name

    def prune(self, versions: Iterable[Version]) -> None:
        self._db.write_in(
            "update versions set pruned = true where adapter in ({})", (each.adapter for each in versions)
        )

    def versions(self, agent: str) -> list[Version]:
        return self._find("agent = ?", agent)

    def in_state(self, agent: str, state: VersionState) -> Version | None:
        """Returns the version in a state that only one can have at a time: passed, shadow, staged, canary or live."""
        return next(
            iter(self._find("state = ? and agent = ? and base_model = ?", state, agent, self._base_model)), None
        )

    def in_traffic(self) -> list[Version]:
        """Returns the versions of all agents that engines must serve, on any base model."""
        return self._find("state in ('live', 'canary', 'staged', 'shadow')")

    def tainted(self) -> list[Version]:
        """Returns the versions that descend from erased data and have not been deleted yet."""
        return self._find("erase_by is not null")

    def erased_adapters(self) -> set[str]:
        return {row["adapter"] for row in self._db.rows("select adapter from versions where state = 'erased'")}

    def canaries(self) -> dict[str, Canary]:
        rows = (row | {"thresholds": row["thresholds"] or "null"} for row in self._db.rows("select * from canaries"))
        return {
            row["agent"]: Canary(**flagged(decoded(row, "thresholds", "follows"), "challenge", "by_operator"))
            for row in rows
        }

    def set_thresholds(self, canary: Canary, thresholds: dict[str, float], reason: str, figures: Json) -> None:
        """Changes how much a student answers."""
        self._db.write("update canaries set thresholds = ? where id = ?", [as_json(thresholds), canary.id])
        sql = "update versions set reason = ? where agent = ? and name = ?"
        self._db.write(sql, [reason, canary.agent, canary.version])
        self._decisions.add(canary.agent, canary.version, "share_changed", reason, figures)

    def predecessors(self, agent: str) -> Iterator[str]:
        """Yields the versions that served before the live one, newest first, leaving out deleted ones."""
        seen, version = {BASE}, self.version(agent, self.state(agent).live)
        while version and version.name not in seen:
            seen.add(version.name)
            version = self.version(agent, self._or_base(agent, version.replaced or BASE))
            if version and version.name not in seen and version.has_files:
                yield version.name
        if len(seen) > 1:
            yield BASE

    def add_revision(self, definition: Json) -> str:
        """Keeps an agent's prompt and tools, so that what is logged under them can be brought up to date later."""
        row = {"hash": (revision := revision_of(definition)), "definition": definition}
        self._db.insert("revisions", row, replacing="hash")
        return revision

    def describe(self, agent: str, definition: Json, by: str | None = None) -> None:
        """Stores the agent's prompt and tools as its current revision, which the learner trains for."""
        with self._db.transaction(CONTROL):
            self.update(agent, revision=self.add_revision(definition), described_by=by)

    def definition(self, revision: str | None) -> Json | None:
        rows = self._db.rows("select definition from revisions where hash = ?", [revision])
        return next((orjson.loads(row["definition"]) for row in rows), None)

    def revision_updater(self, state: AgentState) -> RevisionUpdater:
        return RevisionUpdater(state.revision or "", self.definition)

    def tools(self, agent: str) -> list[Json]:
        """Returns the definitions of the agent's MCP tools, as a gateway last saw them."""
        definition = self.definition(self._stored_state(agent).revision)
        return list(definition["tools"]) if definition else []

    def instructions(self, agent: str) -> dict[str, str]:
        """Returns the instructions of the agent's MCP servers, by server, as a gateway last saw them."""
        return dict((self.definition(self._stored_state(agent).revision) or {}).get("instructions", {}))

    def adopt_base_model(self, agent: str) -> bool:
        """Records the base model that the agent learns on, and returns whether it was another before."""
        with self._db.transaction(CONTROL):
            previous = self._stored_state(agent).base_model
            self.update(agent, base_model=self._base_model)
        return previous not in (None, self._base_model)

    def require_pins_servable(self, agents: Iterable[str]) -> None:
        """Raises if an agent is pinned to another base model's version, since `base` may not stand in for a pin."""
        for state in map(self._stored_state, agents):
            live = self.version(state.name, state.live)
            if state.pinned and live and live.base_model != self._base_model:
                raise PawlError(
                    f"engine.model: {state.name} is pinned to {live.name}, which was trained on {live.base_model}; "
                    f"set that model again, or run `pawl unpin --agent {state.name}` to learn afresh on this one"
                )

    def reserve_name(self, agent: str) -> str:
        with self._db.transaction(CONTROL):
            number = self.state(agent).versions_made + 1
            self._ledger.add("version", agent, number)
            self.update(agent, versions_made=number)
        return f"v{number}"

    def publish(self, version: Version, trained_on: Iterable[str]) -> None:
        """Adds a new version. It becomes the head, unless another version has been chosen since its run began."""
        with self._db.transaction(CONTROL):
            parent = self.version(version.agent, version.parent)
            self._db.insert("versions", vars(version) | {"erase_by": parent and parent.erase_by})
            rows = [(version.agent, version.name, interaction) for interaction in trained_on]
            self._db.write_many("insert into trained_on values (?, ?, ?)", rows)
            if self.state(version.agent).head == version.parent:
                self.update(version.agent, head=version.name)
            self._enter(version.agent, version.name, lifecycle.Transition(version.state, version.reason))

    def set_evidence(self, version: Version) -> None:
        sql = "update versions set evidence = ? where adapter = ?"
        self._db.write(sql, [as_json(version.evidence), version.adapter])

    def apply(self, agent: str, name: str, event: lifecycle.Event) -> lifecycle.Transition | None:
        """Asks `next_state` what the event does to the version, stores the answer, and returns it."""
        with self._db.transaction(CONTROL):
            version = self.version(agent, name)
            # `base` has no row. Like a retired version, it can always be given traffic again.
            if transition := lifecycle.next_state(version.state if version else VersionState.RETIRED, event):
                self._enter(agent, name, transition, event)
            return transition

    def record_probe_passed(self, staged: Version) -> None:
        """Records that an engine has reproduced the version's probe."""
        with self._db.transaction(CONTROL):
            self.apply(staged.agent, staged.name, lifecycle.ProbePassed(staged.reason, staged.agent in self.canaries()))

    def record_probe_failed(self, staged: Version, reason: str) -> None:
        """Records that no engine can serve the version."""
        self.apply(staged.agent, staged.name, lifecycle.ProbeFailed(reason))

    def go_live(self, agent: str, name: str, reason: str) -> None:
        """Promotes the version, without moving the head."""
        self.apply(agent, name, lifecycle.Promoted(reason))

    def go_back(self, agent: str, name: str, reason: str) -> None:
        """Rolls the live version back, to this one."""
        self.apply(agent, name, lifecycle.Restored(reason))

    def end_canary(self, agent: str, reason: str, *, rolled_back: bool = False) -> None:
        with self._db.transaction(CONTROL):
            if canary := self.canaries().get(agent):
                self._db.write("delete from canaries where agent = ?", [agent])
                event = lifecycle.RolledBack if rolled_back else lifecycle.Withdrawn
                self.apply(agent, canary.version, event(reason, canary.challenge))

    def hold_traffic(self, agent: str, reason: str) -> None:
        """Ends the canary and withdraws the staged version, so that only the live one gets traffic."""
        with self._db.transaction(CONTROL):
            self.end_canary(agent, reason)
            self._withdraw(agent, VersionState.STAGED, reason)

    def set_head(self, agent: str, name: str, reason: str) -> None:
        """Makes the next run start from this version, and withdraws all that were on their way to traffic."""
        with self._db.transaction(CONTROL):
            self.hold_traffic(agent, reason)
            self._withdraw(agent, VersionState.SHADOW, reason)
            self._withdraw(agent, VersionState.PASSED, reason)
            self.update(agent, head=name)

    def doom(self, version: Version) -> None:
        """Erases the version: at once, or, if it is live, as soon as another takes over."""
        self._db.write("update versions set doomed = true where adapter = ?", [version.adapter])
        self.apply(version.agent, version.name, lifecycle.DataErased(version.base_model == self._base_model))

    def update(self, agent: str, **changes: Any) -> None:
        with self._db.transaction(CONTROL):
            self._db.insert("agents", vars(replace(self._stored_state(agent), **changes)), replacing="name")

    def _enter(self, agent: str, name: str, to: lifecycle.Transition, event: lifecycle.Event | None = None) -> None:
        """Writes a version's new state, with all that follows from it for other versions and tables."""
        took_its_place = f"{name} took its place before it was served"
        match to.state:
            case VersionState.PASSED:
                self._withdraw(agent, VersionState.PASSED, took_its_place)
            case VersionState.STAGED if to.canary_share is None:
                self.end_canary(agent, f"{name} was promoted instead")
                self._withdraw(agent, VersionState.STAGED, took_its_place)
            case VersionState.STAGED if to.canary_share is not None:
                self._start_canary(agent, name, to.canary_share, to.reason or "", event)
            case VersionState.LIVE:
                self._replace_live(agent, name, to, rollback=isinstance(event, lifecycle.Restored))
            case VersionState.REJECTED:
                self._drop_head(agent, name)
            case VersionState.REFUSED:
                self._fail_run(agent, name, to.reason or "")
                self._drop_head(agent, name)
            case VersionState.ERASED:
                self._erase(agent, name, to.reason or "")
        sql = "update versions set state = ?, reason = ? where agent = ? and name = ?"
        self._db.write(sql, [to.state, None if to.state is VersionState.LIVE else to.reason, agent, name])

    def _withdraw(self, agent: str, state: VersionState, reason: str) -> None:
        for version in self._find("state = ? and agent = ?", state, agent):
            self.apply(agent, version.name, lifecycle.Withdrawn(reason))

    def _start_canary(self, agent: str, name: str, share: float, reason: str, event: lifecycle.Event | None) -> None:
        canary, before = Canary(secrets.token_hex(8), agent, name, share, time.time()), self.canaries().get(agent)
        if isinstance(event, lifecycle.GivenCanary):
            canary = replace(canary, challenge=event.challenger, by_operator=event.by_operator)
        elif isinstance(event, lifecycle.Shadowed):
            follows = [before.id, *before.follows][:_FOLLOWED_CANARIES] if before and before.by_parts else []
            canary = replace(canary, thresholds=event.thresholds, follows=follows)
        self.hold_traffic(agent, f"{name} was given the canary")
        self._db.insert("canaries", vars(canary), replacing="agent")
        self._decisions.add(agent, name, "canary", reason, {"share": share, "live": self.state(agent).live})

    def _replace_live(self, agent: str, name: str, to: lifecycle.Transition, *, rollback: bool) -> None:
        old, reason = self._stored_state(agent).live, to.reason or ""
        self.hold_traffic(agent, f"{name} went live")
        self._withdraw(agent, VersionState.SHADOW, f"{name} went live")
        self.apply(agent, old, lifecycle.RolledBack(reason) if rollback else lifecycle.Replaced(name))
        self.update(agent, live=name, keeps_old_model=False)
        if (version := self.version(agent, old)) and version.doomed:
            self.doom(version)
        # A rollback leaves `replaced` alone, so that the next one goes further back instead of undoing it.
        if not rollback:
            self._db.write("update versions set replaced = ? where agent = ? and name = ?", [old, agent, name])
            self._quarantines.end_with_promotion(agent, name)
            self._decisions.add(agent, name, "promoted", reason, {"replaced": old, **to.figures})

    def _drop_head(self, agent: str, name: str) -> None:
        """If the version is the head, makes the next run start from its parent."""
        if self.state(agent).head == name and (version := self.version(agent, name)):
            self.update(agent, head=self.with_files_from(agent, version.parent))

    def _fail_run(self, agent: str, name: str, reason: str) -> None:
        """Fails the run that made a refused version. Its ratings become new again, so that none is lost."""
        if (canary := self.canaries().get(agent)) and canary.version == name:
            self.end_canary(agent, reason)
        self._decisions.add(agent, name, "refused", reason)
        if version := self.version(agent, name):
            self._db.write("update runs set status = 'failed', reason = ? where id = ?", [reason, version.run])
            self._db.write("update feedback set run = null where run = ?", [version.run])
            self._db.write("update teacher_replies set run = null where agent = ? and run = ?", [agent, version.run])

    def _erase(self, agent: str, name: str, reason: str) -> None:
        """Keeps the version's name and parent. The probe is deleted, since it was computed from the weights."""
        sql = "update versions set probe = ?, erase_by = null where agent = ? and name = ?"
        self._db.write(sql, [_NO_PROBE, agent, name])
        self._db.write("delete from trained_on where agent = ? and version = ?", [agent, name])
        self._db.write("update agents set live = 'base' where name = ? and live = ?", [agent, name])
        self._db.write("update agents set head = 'base' where name = ? and head = ?", [agent, name])
        self._decisions.add(agent, name, "erased", reason)

    def _stored_state(self, agent: str) -> AgentState:
        rows = self._db.rows("select * from agents where name = ?", [agent])
        return AgentState(**flagged(rows[0], "pinned", "paused", "keeps_old_model")) if rows else AgentState(agent)

    def _or_base(self, agent: str, name: str) -> str:
        version = self.version(agent, name)
        return name if version and version.base_model == self._base_model else BASE

    def _find(self, condition: str, *parameters: str) -> list[Version]:
        rows = self._db.rows(f"select * from versions where {condition} order by created, name", parameters)
        return [_version(flagged(decoded(row, "evidence", "probe"), "doomed", "pruned")) for row in rows]


def _version(row: Json) -> Version:
    row.update(state=VersionState(row["state"]), probe=Probe(**row["probe"]))
    return Version(**row)
