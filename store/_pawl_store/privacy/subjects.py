"""Keyed hashes that stand for users and keys, where a record must outlive the name."""

from collections.abc import Mapping
from hashlib import blake2b
from itertools import chain
from typing import NamedTuple, Self

import orjson


class Tenant(NamedTuple):
    """The agent and key to which a standing or an erasure is limited. None stands for all."""

    agent: str | None = None
    key: str | None = None

    def enclosing(self) -> list[Self]:
        """Returns this tenant and each wider one that contains it, narrowest first."""
        scopes = (self, self._replace(key=None), self._replace(agent=None), self._replace(agent=None, key=None))
        return list(dict.fromkeys(scopes))

    def sql_filter(self, agent: str, key: str) -> str:
        """Returns SQL for whether those columns fall within this tenant. Its values are in `_asdict()`."""
        return f"{agent} = coalesce(:agent, {agent}) and {key} = coalesce(:key, {key})"


EVERYWHERE = Tenant()


class Subjects:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def user(self, name: str) -> str:
        return self.of("user", name)

    def caller(self, forwarded: Mapping[str, str]) -> str | None:
        """Two callers may differ only in the headers, such as a token, that are forwarded to their tools."""
        return self.of("caller", *chain(*sorted(forwarded.items()))) if forwarded else None

    def conversation(self, agent: str, key: str, user: str | None, conversation: str) -> str:
        return self.of("conversation", agent, key, user, conversation)

    def of(self, kind: str, *names: str | None) -> str:
        return blake2b(orjson.dumps([kind, *names]), key=self._secret, digest_size=16).hexdigest()


def with_tenant(subject: str, tenant: Tenant) -> str:
    """Appends the tenant to a subject's hash. It stays readable, so that a command can be replayed from the ledger."""
    return subject if tenant == EVERYWHERE else f"{subject} {orjson.dumps([*tenant]).decode()}"


def split_scoped(scoped: str) -> tuple[str, Tenant]:
    subject, _, tenant = scoped.partition(" ")
    return subject, Tenant(*orjson.loads(tenant or "[]"))
