"""Each agent's line of versions. A version's state changes here and nowhere else."""

import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import orjson

from _pawl_core import BASE, ApiError, Canary, Json, PawlError, Probe, Version, VersionState
from _pawl_core.chat import RevisionUpdater, revision_of
from _pawl_store.db.base import CONTROL, Database, decoded, flagged
from _pawl_store.feedback.quarantines import Quarantines
from _pawl_store.privacy.ledger import Ledger
from _pawl_store.versions.decisions import DecisionLog

_NO_PROBE = orjson.dumps(Probe([], [], [], [])).decode()
_ASKED_FOR_PRECISION = 3600


@dataclass(frozen=True)
class AgentState:
    name: str
    revision: str | None = None
    live: str = BASE
    # What the next run starts from: the newest version that was not rejected, unless another has been chosen since.
    head: str = BASE
    versions_made: int = 0
    # The model that the agent's ratings have been taught to.
    base_model: str | None = None
    pinned: bool = False
    paused: bool = False
    # After an erasure: the serial number up to which ratings are being learned again.
    rebuilding: int | None = None
    # The gateway whose prompt and tools `revision` stands for.
    described_by: str | None = None


class Registry:
    """Seen from one base model. Another model's version is never live or a head here: `base` stands in for it."""

    def __init__(
        self, db: Database, base_model: str, decisions: DecisionLog, ledger: Ledger, quarantines: Quarantines
    ) -> None:
        self._db = db
        self._base_model = base_model
        self._decisions = decisions
        self._ledger = ledger
        self._quarantines = quarantines

    def state(self, agent: str) -> AgentState:
        line = self._stored_line(agent)
        return replace(line, live=self._or_base(agent, line.live), head=self._or_base(agent, line.head))

    def version(self, agent: str, name: str) -> Version | None:
        return next(iter(self._find("agent = ? and name = ?", agent, name)), None)

    def servable(self, agent: str, name: str) -> Version | None:
        """None is the base model."""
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
        """As `servable`, and keeps it from being pruned."""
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
        """That version, or else its nearest ancestor that has not been deleted."""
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
        """For the states that one version has at a time."""
        return next(
            iter(self._find("state = ? and agent = ? and base_model = ?", state, agent, self._base_model)), None
        )

    def in_traffic(self) -> list[Version]:
        """Those of all agents, on any base model."""
        return self._find("state in ('live', 'canary', 'staged')")

    def tainted(self) -> list[Version]:
        """Those that descend from erased data, and are still there."""
        return self._find("erase_by is not null")

    def erased_adapters(self) -> set[str]:
        return {row["adapter"] for row in self._db.rows("select adapter from versions where state = 'erased'")}

    def canaries(self) -> dict[str, Canary]:
        return {row["agent"]: Canary(**flagged(row, "challenge")) for row in self._db.rows("select * from canaries")}

    def predecessors(self, agent: str) -> Iterator[str]:
        """The version that the live one replaced, the one which that replaced, and so on, bar any that are deleted."""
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
        row = {"hash": (revision := revision_of(definition)), "definition": orjson.dumps(definition).decode()}
        self._db.insert("revisions", row, replacing="hash")
        return revision

    def describe(self, agent: str, definition: Json, by: str | None = None) -> None:
        """Makes it the one that the learner trains for."""
        with self._db.transaction(CONTROL):
            self.update(agent, revision=self.add_revision(definition), described_by=by)

    def definition(self, revision: str | None) -> Json | None:
        rows = self._db.rows("select definition from revisions where hash = ?", [revision])
        return next((orjson.loads(row["definition"]) for row in rows), None)

    def revision_updater(self, line: AgentState) -> RevisionUpdater:
        return RevisionUpdater(line.revision or "", self.definition)

    def tools(self, agent: str) -> list[Json]:
        """The definitions of its MCP tools, as a gateway last saw them."""
        definition = self.definition(self._stored_line(agent).revision)
        return list(definition["tools"]) if definition else []

    def adopt_base_model(self, agent: str) -> bool:
        """Returns whether the agent's ratings were last taught to another model."""
        with self._db.transaction(CONTROL):
            line = self._stored_line(agent)
            head = self.version(agent, line.head)
            self.update(agent, base_model=self._base_model)
        return (line.base_model or (head and head.base_model) or self._base_model) != self._base_model

    def require_pins_servable(self, agents: Iterable[str]) -> None:
        """A pin says to serve that version and no other, so the base model may not stand in for it."""
        for line in map(self._stored_line, agents):
            live = self.version(line.name, line.live)
            if line.pinned and live and live.base_model != self._base_model:
                raise PawlError(
                    f"engine.model: {line.name} is pinned to {live.name}, which was trained on {live.base_model}; "
                    f"set that model again, or run `pawl unpin --agent {line.name}` to learn afresh on this one"
                )

    def reserve_name(self, agent: str) -> str:
        with self._db.transaction(CONTROL):
            number = self.state(agent).versions_made + 1
            self._ledger.add("version", agent, number)
            self.update(agent, versions_made=number)
        return f"v{number}"

    def publish(self, version: Version, trained_on: Iterable[str]) -> None:
        """It becomes the head, unless another version has been chosen since its run began."""
        with self._db.transaction(CONTROL):
            parent = self.version(version.agent, version.parent)
            self._db.insert("versions", vars(version) | {"erase_by": parent and parent.erase_by})
            rows = [(version.agent, version.name, interaction) for interaction in trained_on]
            self._db.write_many("insert into trained_on values (?, ?, ?)", rows)
            if self.state(version.agent).head == version.parent:
                self.update(version.agent, head=version.name)
            self.place(version, version.state, version.reason)

    def place(self, version: Version, state: VersionState, reason: str | None, evidence: Json | None = None) -> None:
        """Moves a version among the states that have no traffic. A staged one goes live once it is proved."""
        agent = version.agent
        with self._db.transaction(CONTROL):
            if state is VersionState.STAGED:
                self.end_canary(agent, f"{version.name} was promoted instead")
            if state in (VersionState.STAGED, VersionState.PASSED):
                self._unqueue(agent, f"{version.name} took its place before it was served", state)
            self._set_state(agent, version.name, state, reason)
            if state is VersionState.REJECTED and self.state(agent).head == version.name:
                self.update(agent, head=self.with_files_from(agent, version.parent))
            if evidence is not None:
                sql = "update versions set evidence = ? where adapter = ?"
                self._db.write(sql, [orjson.dumps(evidence).decode(), version.adapter])

    def start_canary(self, agent: str, name: str, share: float, reason: str, *, challenge: bool = False) -> None:
        """One that has the canary already keeps its evidence."""
        with self._db.transaction(CONTROL):
            if name == getattr(self.canaries().get(agent), "version", None):
                return
            self.end_canary(agent, f"{name} was given the canary")
            self._unqueue(agent, f"{name} was given the canary", VersionState.STAGED)
            self._set_state(agent, name, VersionState.STAGED, reason)
            canary = Canary(secrets.token_hex(8), agent, name, share, time.time(), challenge)
            self._db.insert("canaries", vars(canary), replacing="agent")
            self._decisions.add(agent, name, "canary", reason, {"share": share, "live": self.state(agent).live})

    def end_canary(self, agent: str, reason: str, state: VersionState = VersionState.CANDIDATE) -> None:
        with self._db.transaction(CONTROL):
            if canary := self.canaries().get(agent):
                self._db.write("delete from canaries where agent = ?", [agent])
                self._set_state(agent, canary.version, VersionState.RETIRED if canary.challenge else state, reason)

    def confirm(self, staged: Version) -> None:
        """An engine has reproduced this version's probe."""
        with self._db.transaction(CONTROL):
            if not self._still_staged(staged):
                return
            if staged.agent in self.canaries():
                self._set_state(staged.agent, staged.name, VersionState.CANARY, staged.reason)
            else:
                self.go_live(staged.agent, staged.name, staged.reason or 'learner.promote is "always"')

    def refuse(self, staged: Version, reason: str) -> None:
        """An engine cannot serve this version. Its ratings become new again, so that nothing taught is lost."""
        with self._db.transaction(CONTROL):
            if not self._still_staged(staged):
                return
            self.end_canary(staged.agent, reason)
            self._set_state(staged.agent, staged.name, VersionState.REFUSED, reason)
            self._decisions.add(staged.agent, staged.name, "refused", reason)
            self._db.write("update runs set status = 'failed', reason = ? where id = ?", [reason, staged.run])
            self._db.write("update feedback set run = null where run = ?", [staged.run])
            if self.state(staged.agent).head == staged.name:
                self.update(staged.agent, head=self.with_files_from(staged.agent, staged.parent))

    def go_live(self, agent: str, name: str, reason: str, evidence: Json | None = None) -> None:
        """A promotion, of a version that an engine has proved. The head stays where it is."""
        with self._db.transaction(CONTROL):
            old = self._swap(agent, name, VersionState.RETIRED, f"replaced by {name}")
            self._db.write("update versions set replaced = ? where agent = ? and name = ?", [old, agent, name])
            self._quarantines.end_with_promotion(agent, name)
            self._decisions.add(agent, name, "promoted", reason, {"replaced": old, **(evidence or {})})

    def go_back(self, agent: str, name: str, reason: str) -> None:
        """`replaced` is left alone, so that the next rollback goes further back instead of undoing this one."""
        with self._db.transaction(CONTROL):
            self._swap(agent, name, VersionState.ROLLED_BACK, reason)

    def learn_from(self, agent: str, name: str, reason: str) -> None:
        """Makes it the head. Whatever was on its way to traffic stays out."""
        with self._db.transaction(CONTROL):
            self.hold_traffic(agent, reason)
            self._unqueue(agent, reason, VersionState.PASSED)
            self.update(agent, head=name)

    def hold_traffic(self, agent: str, reason: str) -> None:
        with self._db.transaction(CONTROL):
            self.end_canary(agent, reason)
            self._unqueue(agent, reason, VersionState.STAGED)

    def doom(self, version: Version) -> None:
        """One that is live serves on, until another takes over."""
        self._db.write("update versions set doomed = true where adapter = ?", [version.adapter])
        if version.state is not VersionState.LIVE or version.base_model != self._base_model:
            self._erase(version)

    def update(self, agent: str, **changes: Any) -> None:
        with self._db.transaction(CONTROL):
            self._db.insert("agents", vars(replace(self._stored_line(agent), **changes)), replacing="name")

    def _swap(self, agent: str, name: str, old_state: VersionState, reason: str) -> str:
        """Returns the version that was live."""
        old = self._stored_line(agent).live
        self.hold_traffic(agent, f"{name} went live")
        self._set_state(agent, old, old_state, reason)
        self._set_state(agent, name, VersionState.LIVE, None)
        self.update(agent, live=name)
        if (version := self.version(agent, old)) and version.doomed and old != name:
            self._erase(version)
        return old

    def _erase(self, version: Version) -> None:
        """Its name and place in the line stay. The probe goes, since it was computed from the weights."""
        reason = "it descended from erased data"
        self._db.write(
            "update versions set state = 'erased', reason = ?, probe = ?, erase_by = null where adapter = ?",
            [reason, _NO_PROBE, version.adapter],
        )
        self._db.write("delete from trained_on where agent = ? and version = ?", [version.agent, version.name])
        self._db.write("update agents set live = 'base' where name = ? and live = ?", [version.agent, version.name])
        self._db.write("update agents set head = 'base' where name = ? and head = ?", [version.agent, version.name])
        self._decisions.add(version.agent, version.name, "erased", reason)

    def _still_staged(self, version: Version) -> bool:
        return bool(self._find("adapter = ? and state = 'staged'", version.adapter))

    def _unqueue(self, agent: str, reason: str, state: VersionState) -> None:
        sql = "update versions set state = 'candidate', reason = ? where state = ? and agent = ?"
        self._db.write(sql, [reason, state, agent])

    def _set_state(self, agent: str, name: str, state: VersionState, reason: str | None) -> None:
        sql = "update versions set state = ?, reason = ? where agent = ? and name = ? and state != 'erased'"
        self._db.write(sql, [state, reason, agent, name])

    def _stored_line(self, agent: str) -> AgentState:
        rows = self._db.rows("select * from agents where name = ?", [agent])
        return AgentState(**flagged(rows[0], "pinned", "paused")) if rows else AgentState(agent)

    def _or_base(self, agent: str, name: str) -> str:
        version = self.version(agent, name)
        return name if version and version.base_model == self._base_model else BASE

    def _find(self, condition: str, *parameters: str) -> list[Version]:
        rows = self._db.rows(f"select * from versions where {condition} order by created, name", parameters)
        return [_version(flagged(decoded(row, "evidence", "probe"), "doomed", "pruned")) for row in rows]


def _version(row: Json) -> Version:
    row.update(state=VersionState(row["state"]), probe=Probe(**row["probe"]))
    return Version(**row)
