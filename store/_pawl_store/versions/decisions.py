"""The log of what the gate or the operator decided about each version, and why."""

import secrets
import time
from dataclasses import fields

from _pawl_core import Decision, Json
from _pawl_store.db.base import Parameters, Queries, decoded, quoted

_COLUMNS = quoted(field.name for field in fields(Decision))


class DecisionLog(Queries):
    def add(self, agent: str, version: str, action: str, reason: str, evidence: Json | None = None) -> None:
        decision_id = f"dec_{time.time_ns():016x}{secrets.token_hex(2)}"
        decision = Decision(decision_id, time.time(), agent, version, action, reason, evidence or {})
        self._db.insert("decisions", vars(decision) | {"announced": False})

    def newest(self, agent: str, limit: int) -> list[Decision]:
        return self._find("agent = ? order by id desc limit ?", [agent, limit])

    def about(self, agent: str, version: str) -> list[Decision]:
        return self._find("agent = ? and version = ? order by id", [agent, version])

    def unannounced(self, limit: int) -> list[Decision]:
        return self._find("not announced order by id limit ?", [limit])

    def mark_announced(self, decision: Decision) -> None:
        self._db.write("update decisions set announced = true where id = ?", [decision.id])

    def _find(self, condition: str, parameters: Parameters) -> list[Decision]:
        rows = self._db.rows(f"select {_COLUMNS} from decisions where {condition}", parameters)
        return [Decision(**decoded(row, "evidence")) for row in rows]
