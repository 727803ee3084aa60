"""Each agent's line of versions. A version's state changes here and nowhere else."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import orjson

from pawl_core._errors import ApiError
from pawl_core._records import BASE, Json, Probe, Version, VersionState
from pawl_core._store.database import CONTROL, Database, decoded


@dataclass(frozen=True)
class Line:
    name: str
    revision: str | None = None
    live: str = BASE
    # What the next run starts from: the newest version, unless the operator has chosen another since.
    head: str = BASE
    versions_made: int = 0
    # The model that the agent's ratings have been taught to.
    base_model: str | None = None


class Registry:
    """Seen from one base model. Another model's version is never live or a head here: `base` stands in for it."""

    def __init__(self, db: Database, base_model: str) -> None:
        self._db = db
        self._base_model = base_model

    def line(self, agent: str) -> Line:
        line = self._stored_line(agent)
        return replace(line, live=self._or_base(agent, line.live), head=self._or_base(agent, line.head))

    def version(self, agent: str, name: str) -> Version | None:
        return next(iter(self._find("agent = ? and name = ?", agent, name)), None)

    def versions(self, agent: str) -> list[Version]:
        return self._find("agent = ?", agent)

    def in_traffic(self) -> list[Version]:
        """The live and staged versions of all agents, on any base model."""
        return self._find("state in ('live', 'staged')")

    def trained_on(self, agent: str, name: str) -> list[str]:
        rows = self._db.rows("select interaction from trained_on where agent = ? and version = ?", [agent, name])
        return [row["interaction"] for row in rows]

    def set_revision(self, agent: str, revision: str, definition: Json) -> None:
        with self._db.transaction(CONTROL):
            self._db.write(
                "insert into revisions values (?, ?) on conflict do nothing",
                [revision, orjson.dumps(definition).decode()],
            )
            self._update(agent, revision=revision)

    def tools(self, agent: str) -> list[Json]:
        """The definitions of its MCP tools, as a gateway last saw them."""
        rows = self._db.rows("select definition from revisions where hash = ?", [self._stored_line(agent).revision])
        return list(orjson.loads(rows[0]["definition"])["tools"]) if rows else []

    def adopt_base_model(self, agent: str) -> bool:
        """Returns whether the agent's ratings were last taught to another model."""
        with self._db.transaction(CONTROL):
            line = self._stored_line(agent)
            head = self.version(agent, line.head)
            self._update(agent, base_model=self._base_model)
        return (line.base_model or (head and head.base_model) or self._base_model) != self._base_model

    def reserve_name(self, agent: str) -> str:
        with self._db.transaction(CONTROL):
            number = self.line(agent).versions_made + 1
            self._update(agent, versions_made=number)
        return f"v{number}"

    def publish(self, version: Version, trained_on: Iterable[str], *, expected_head: str) -> Version:
        """Adds a candidate or a staged version, and returns it as stored."""
        with self._db.transaction(CONTROL):
            if self.line(version.agent).head == expected_head:
                self._update(version.agent, head=version.name)
            else:
                reason = "the operator chose another version while this one trained"
                version = replace(version, state=VersionState.CANDIDATE, reason=reason)
            if version.state is VersionState.STAGED:
                self._unstage(version.agent, f"{version.name} was trained before this one was served")
            self._db.insert("versions", vars(version))
            rows = [(version.agent, version.name, interaction) for interaction in trained_on]
            self._db.write_many("insert into trained_on values (?, ?, ?)", rows)
        return version

    def confirm(self, staged: Version) -> None:
        """An engine has reproduced this version's probe."""
        with self._db.transaction(CONTROL):
            if self._still_staged(staged):
                self._go_live(staged.agent, staged.name, VersionState.RETIRED, f"replaced by {staged.name}")

    def refuse(self, staged: Version, reason: str) -> None:
        """An engine cannot serve this version. Its ratings become new again, so that nothing taught is lost."""
        with self._db.transaction(CONTROL):
            if not self._still_staged(staged):
                return
            self._set_state(staged.agent, staged.name, VersionState.REFUSED, reason)
            self._db.write("update runs set status = 'failed', reason = ? where id = ?", [reason, staged.run])
            self._db.write("update feedback set run = null where run = ?", [staged.run])
            if self.line(staged.agent).head == staged.name:
                self._update(staged.agent, head=staged.parent)

    def rollback_target(self, agent: str) -> str:
        """The version that the live one replaced."""
        live = self.version(agent, self.line(agent).live)
        if live is None:
            raise ApiError(409, f"{agent} serves the base model; there is nothing to roll back.")
        return self._or_base(agent, live.replaced or BASE)

    def choose(self, agent: str, name: str, *, rollback: bool) -> None:
        """The operator makes a proven version live. Learning goes on from it."""
        with self._db.transaction(CONTROL):
            self._unstage(agent, f"the operator chose {name} instead")
            self._update(agent, head=name)
            if self._stored_line(agent).live == name:
                return
            if rollback:
                self._go_live(agent, name, VersionState.ROLLED_BACK, f"the operator rolled back to {name}")
            else:
                self._go_live(agent, name, VersionState.RETIRED, f"the operator promoted {name}")

    def _go_live(self, agent: str, name: str, old_state: VersionState, reason: str) -> None:
        old = self._stored_line(agent).live
        self._set_state(agent, old, old_state, reason)
        self._set_state(agent, name, VersionState.LIVE, None)
        self._update(agent, live=name)
        # Left alone by a rollback, so that the next one goes further back instead of undoing it.
        if old_state is VersionState.RETIRED:
            self._db.write("update versions set replaced = ? where agent = ? and name = ?", [old, agent, name])

    def _still_staged(self, version: Version) -> bool:
        return bool(self._find("adapter = ? and state = 'staged'", version.adapter))

    def _unstage(self, agent: str, reason: str) -> None:
        for version in self._find("agent = ? and state = 'staged'", agent):
            self._set_state(agent, version.name, VersionState.CANDIDATE, reason)

    def _set_state(self, agent: str, name: str, state: VersionState, reason: str | None) -> None:
        self._db.write(
            "update versions set state = ?, reason = ? where agent = ? and name = ?", [state, reason, agent, name]
        )

    def _stored_line(self, agent: str) -> Line:
        rows = self._db.rows("select * from agents where name = ?", [agent])
        return Line(**rows[0]) if rows else Line(agent)

    def _or_base(self, agent: str, name: str) -> str:
        version = self.version(agent, name)
        return name if version and version.base_model == self._base_model else BASE

    def _update(self, agent: str, **changes: Any) -> None:
        self._db.insert("agents", vars(replace(self._stored_line(agent), **changes)), replacing="name")

    def _find(self, condition: str, *parameters: str) -> list[Version]:
        rows = self._db.rows(f"select * from versions where {condition} order by created", parameters)
        return [_version(decoded(row, "evidence", "probe")) for row in rows]


def _version(row: Json) -> Version:
    row.update(state=VersionState(row["state"]), probe=Probe(**row["probe"]))
    return Version(**row)
