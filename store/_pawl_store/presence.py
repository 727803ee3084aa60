"""Which gateways and learners are running, and what each is doing."""

from dataclasses import dataclass, field

import orjson

from _pawl_store.db.base import PRESENT, Queries, as_json


@dataclass(frozen=True)
class GatewayPresence:
    id: str
    # Gateways with the same model, replicas and agents form a pool. Its oldest member loads and unloads adapters.
    pool: str
    # The adapters that new requests get, by agent and by `agent@canary`.
    live: dict[str, str]
    # Adapters with requests under way, and when adapters were last asked for.
    busy: list[str]
    last_used: dict[str, float]
    # For each replica, the adapters that have passed this gateway's probe there.
    proven: dict[str, list[str]]
    # Why each replica that cannot serve cannot, and those of them that may still be loading their model.
    problems: dict[str, str] = field(default_factory=dict)
    starting: list[str] = field(default_factory=list)
    # The MCP servers that are not connected. Their errors may quote a secret, and so are not stored.
    servers_down: list[str] = field(default_factory=list)


class Gateways(Queries):
    def announce(self, presence: GatewayPresence, seconds: float) -> None:
        """Records a heartbeat. A gateway that sends none for `seconds` is dropped, and rejoins as the youngest."""
        now = self._db.now()
        self._db.write(f"delete from gateways where not ({PRESENT})", {"now": now})
        self._db.write(
            """insert into gateways values (?, ?, ?, ?)
            on conflict (id) do update set expires = excluded.expires, presence = excluded.presence""",
            [presence.id, now, now + seconds, as_json(presence)],
        )

    def present(self) -> list[GatewayPresence]:
        """Returns the running gateways, oldest first."""
        sql = f"select presence from gateways where {PRESENT} order by joined, id"
        rows = self._db.rows(sql, {"now": self._db.now()})
        return [GatewayPresence(**orjson.loads(row["presence"])) for row in rows]

    def leave(self, gateway_id: str) -> None:
        self._db.write("delete from gateways where id = ?", [gateway_id])


@dataclass(frozen=True)
class LearnerPresence:
    id: str
    agents: list[str]
    # When its schedule next looks for work.
    due: float | None = None
    run: str | None = None
    activity: str | None = None
    # How far the activity is, from 0 to 1.
    progress: float | None = None


class Learners(Queries):
    def announce(self, presence: LearnerPresence, seconds: float) -> None:
        with self._db.transaction():
            self._db.write(f"delete from learners where not ({PRESENT})", {"now": (now := self._db.now())})
            row = {"id": presence.id, "expires": now + seconds, "occupation": presence}
            self._db.insert("learners", row, replacing="id")

    def of(self, agent: str) -> list[LearnerPresence]:
        rows = self._db.rows(f"select occupation from learners where {PRESENT} order by id", {"now": self._db.now()})
        present = [LearnerPresence(**orjson.loads(row["occupation"])) for row in rows]
        return [each for each in present if agent in each.agents]

    def leave(self, learner_id: str) -> None:
        self._db.write("delete from learners where id = ?", [learner_id])
