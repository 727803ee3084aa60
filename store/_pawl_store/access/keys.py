"""API keys, of which only a hash is kept, and what each has used."""

import re
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from hashlib import sha256
from typing import Literal, NamedTuple, TypeAlias

import orjson

from _pawl_core import ApiError, Json
from _pawl_store.db.base import CONTROL, Database, quoted
from _pawl_store.privacy.ledger import Ledger

Role: TypeAlias = Literal["client", "reader", "admin"]
Unit: TypeAlias = Literal["requests", "tokens"]

# How long a gateway may cache a key.
CACHE_SECONDS = 0.25
SECRET = re.compile(r"pawl_[0-9a-f]{48}")
# Reserved names: the two keys from the environment, and the names logged for keyless requests and for imports.
BUILT_IN = ("client", "admin", "anonymous", "import")
PERIOD_SECONDS: dict[Unit, int] = {"requests": 60, "tokens": 86_400}

_BORROWED_SECONDS = 600


@dataclass(frozen=True)
class Key:
    name: str
    role: Role = "client"
    # The agents that it may use. Empty means all.
    agents: tuple[str, ...] = ()
    requests_per_minute: int | None = None
    tokens_per_day: int | None = None
    created: float = 0.0
    expires: float | None = None
    revoked: float | None = None
    rotated: float | None = None

    @property
    def state(self) -> Literal["active", "expired", "revoked"]:
        return "revoked" if self.revoked else "expired" if self.expires and self.expires <= time.time() else "active"

    @property
    def sees_only(self) -> str | None:
        """The key whose interactions it may read, continue and rate under `/v1`. None means every key's."""
        return None if self.role == "admin" and not self.agents else self.name

    def covers(self, agent: str | None) -> bool:
        return not self.agents or agent in self.agents


class UsageWindow(NamedTuple):
    """A rate limit's window: a key's requests in one minute, or its tokens in one day."""

    key: str
    unit: Unit
    period: int

    @classmethod
    def now(cls, key: str, unit: Unit) -> "UsageWindow":
        return cls(key, unit, int(time.time() // PERIOD_SECONDS[unit]))


_COLUMNS = quoted(field.name for field in fields(Key))


class Keys:
    def __init__(self, db: Database, ledger: Ledger) -> None:
        self._db = db
        self._ledger = ledger

    def create(self, key: Key) -> str:
        """Returns its secret. A name is never used again, or a new key would own the old one's interactions."""
        with self._db.transaction(CONTROL):
            if key.name in BUILT_IN:
                raise ApiError(409, f"The name {key.name} is Pawl's own. Choose another.", param="name")
            if self.named(key.name):
                raise ApiError(409, f"There is a key named {key.name}. Choose another name.", param="name")
            self._ledger.add("key", orjson.dumps(key).decode())
            return self._add(key)

    def add_revoked(self, entry: str) -> None:
        """Restores a key from the ledger as revoked, so that its name stays taken and the gateway requires keys."""
        key = Key(**orjson.loads(entry))
        if not self.named(key.name):
            self._add(replace(key, revoked=time.time()))

    def rotate(self, name: str) -> str:
        """Gives it a new secret, and revives it if it was revoked."""
        with self._db.transaction(CONTROL):
            if (key := self.named(name)) and key.expires and key.expires <= time.time():
                raise ApiError(409, f"The key {name} has expired, and so would its new secret. Create another.")
            self.revoke(name)
            sql = "update api_keys set hash = ?, revoked = null, rotated = ? where name = ?"
            self._db.write(sql, [_digest(secret := _new_secret()), time.time(), name])
        return secret

    def revoke(self, name: str) -> None:
        if not (rows := self._db.rows("select hash from api_keys where name = ?", [name])):
            raise ApiError(404, "No key is named that. `pawl keys` lists the names.", code="not_found")
        self._ledger.add("revoked", rows[0]["hash"])
        self.revoke_hash(rows[0]["hash"])

    def revoke_hash(self, digest: str) -> None:
        self._db.write("update api_keys set revoked = ? where hash = ? and revoked is null", [time.time(), digest])

    @contextmanager
    def temporary_admin(self) -> Iterator[str]:
        """Yields the secret of a temporary admin key, for a command that can already write to the store."""
        now, name = time.time(), f"command line {secrets.token_hex(4)}"
        try:
            yield self._add(Key(name, "admin", created=now, expires=now + _BORROWED_SECONDS))
        finally:
            self._db.write("delete from api_keys where name = ?", [name])

    def exist(self) -> bool:
        """Revoked keys count, so that revoking the last one does not turn authentication off."""
        return bool(self._db.rows("select 1 from api_keys limit 1"))

    def all(self) -> list[Key]:
        return list(map(_key, self._db.rows(f"select {_COLUMNS} from api_keys order by name")))

    def named(self, name: str) -> Key | None:
        return next(map(_key, self._db.rows(f"select {_COLUMNS} from api_keys where name = ?", [name])), None)

    def with_secret(self, secret: str) -> Key | None:
        return next(
            map(_key, self._db.rows(f"select {_COLUMNS} from api_keys where hash = ?", [_digest(secret)])), None
        )

    def count(self, used: Mapping[UsageWindow, int]) -> None:
        sql = """
            insert into key_usage values (?, ?, ?, ?) on conflict (key, unit) do update set period = excluded.period,
                amount = excluded.amount + case when key_usage.period = excluded.period then key_usage.amount else 0 end
            where key_usage.period <= excluded.period
        """
        with self._db.transaction():
            self._db.write_many(sql, [(*window, amount) for window, amount in sorted(used.items())])

    def usage(self) -> dict[UsageWindow, int]:
        """Returns each key's requests in the current minute and tokens on the current day."""
        sql = "select key, unit, period, amount from key_usage where (unit, period) in ((?, ?), (?, ?))"
        rows = self._db.rows(sql, [*UsageWindow.now("", "requests")[1:], *UsageWindow.now("", "tokens")[1:]])
        return {UsageWindow(row["key"], row["unit"], row["period"]): row["amount"] for row in rows}

    def _add(self, key: Key) -> str:
        self._db.insert("api_keys", vars(key) | {"hash": _digest(secret := _new_secret())})
        return secret


def _new_secret() -> str:
    return f"pawl_{secrets.token_hex(24)}"


def _digest(secret: str) -> str:
    """A fast hash will do, since the secret has 192 random bits."""
    return sha256(secret.encode()).hexdigest()


def _key(row: Json) -> Key:
    row["agents"] = tuple(orjson.loads(row["agents"]))
    return Key(**row)
