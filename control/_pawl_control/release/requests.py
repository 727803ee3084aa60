"""The operator's commands as request bodies, which the admin routes and the CLI validate before they run them."""

import time
from abc import ABC, abstractmethod
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from _pawl_control.erasure import ErasureManager
from _pawl_control.release import commands
from _pawl_control.release.takeover import Takeover
from _pawl_core import ApiError, Json
from _pawl_core.config import Config, parse_time
from _pawl_store import BUILT_IN, Quarantine, Standing, Store, Tenant

_CLOCK_SKEW_SECONDS = 60
_TENANTS_NAMED = 10

Timestamp = Annotated[float, BeforeValidator(parse_time)]
Name = Annotated[str, Field(min_length=1)]


class _Command(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class MoveTraffic(_Command, ABC):
    """A command that changes which version gets traffic."""

    version: str | None = None
    # The command is refused unless this version is live.
    if_live: str | None = None

    def resolved(self, store: Store, agent: str) -> Self:
        """Returns a copy with the version and `if_live` filled in, so that its meaning cannot change before it runs."""
        with store.transaction():
            live = store.registry.state(agent).live
            if self.if_live not in (None, live):
                message = f"{agent} now serves {live}, not {self.if_live}, so nothing was done."
                raise ApiError(409, message, code="live_version_changed", param="if_live")
            return self.model_copy(update={"version": self._version(store, agent), "if_live": live})

    def destination(self, store: Store, agent: str) -> str:
        """Returns the version that the command gives traffic to."""
        return self._version(store, agent)

    def execute(self, config: Config, store: Store, agent: str) -> None:
        with store.transaction():
            self._move(config, store, agent, self.resolved(store, agent).destination(store, agent))

    @abstractmethod
    def _version(self, store: Store, agent: str) -> str: ...

    @abstractmethod
    def _move(self, config: Config, store: Store, agent: str, name: str) -> None: ...


class Promote(MoveTraffic):
    canary: bool = False

    def _version(self, store: Store, agent: str) -> str:
        return self.version or commands.newest(store, agent)

    def _move(self, config: Config, store: Store, agent: str, name: str) -> None:
        if self.canary and Takeover(config, store).approve(agent, name):
            return
        if self.canary:
            commands.start_canary(store, agent, name, config.gate.canary_share)
        else:
            commands.promote(store, agent, name)


class Rollback(MoveTraffic):
    keep_ratings: bool = False

    def _version(self, store: Store, agent: str) -> str:
        """To end a canary, names that canary, so that a later one that takes its place is not ended instead."""
        name, canary = self.version or commands.previous(store, agent), store.registry.canaries().get(agent)
        return canary.version if canary and not canary.challenge and name == store.registry.state(agent).live else name

    def destination(self, store: Store, agent: str) -> str:
        return commands.rollback_target(store, agent, self._version(store, agent))

    def _move(self, config: Config, store: Store, agent: str, name: str) -> None:
        commands.roll_back(store, agent, name, f"the operator rolled back to {name}", keep_ratings=self.keep_ratings)


class Pin(MoveTraffic):
    def _version(self, store: Store, agent: str) -> str:
        return self.version or store.registry.state(agent).live

    def _move(self, config: Config, store: Store, agent: str, name: str) -> None:
        if name != store.registry.state(agent).live:
            commands.promote(store, agent, name)
        commands.set_pinned(store, agent, pinned=True)


class AddQuarantine(_Command):
    since: Timestamp | None = None
    until: Timestamp | None = None
    tool: Name | None = None
    key: Name | None = None
    revision: Name | None = None
    rated_before: Timestamp | None = None
    reason: str | None = None

    @model_validator(mode="after")
    def _covers_some_and_not_all(self) -> Self:
        if not self.model_dump(exclude={"reason"}, exclude_none=True):
            raise ValueError("a quarantine needs since, until, tool, key, revision or rated_before")
        if self.since is not None and self.until is not None and self.since > self.until:
            raise ValueError("since is later than until")
        if (self.rated_before or 0) > time.time() + _CLOCK_SKEW_SECONDS:
            raise ValueError("the rule's change is in the future, which would set new ratings aside")
        return self

    def execute(self, store: Store, agent: str) -> Json:
        _check_key(store, self.key)
        with store.transaction():
            store.quarantines.add(quarantine := Quarantine(agent, **self.model_dump()))
            covered = store.quarantines.covered(quarantine.id)
            # It can never cover a later rating, so the name is most likely mistyped.
            if self.tool and self.rated_before and not covered:
                raise ApiError(400, f"tool: no reply that was rated by then called {self.tool!r}", param="tool")
        return vars(quarantine) | {"interactions": len(covered)}


class _RaterCommand(_Command):
    user: Name | None = None
    # With a user, these limit the command to one tenant.
    agent: Name | None = None
    key: Name | None = None
    everywhere: bool = False

    def _tenant(self, config: Config, store: Store) -> Tenant:
        """Returns the tenant that is meant. One name in two tenants may be two people, so both need `everywhere`."""
        _check_key(store, self.key)
        if self.agent and self.agent not in (known := dict.fromkeys([*config.agents, *store.registry.agents()])):
            raise ApiError(400, f"agent: should be one of {', '.join(known)}", param="agent")
        tenant = Tenant(self.agent, self.key if self.user else None)
        known_in = store.raters.tenants_of(self.user) if self.user else []
        reached = [each for each in known_in if tenant in each.enclosing()]
        if len(reached) > 1 and not self.everywhere:
            listed = "; ".join(f"agent {each.agent}, key {each.key}" for each in reached[:_TENANTS_NAMED])
            advice = "Give the agent and the key to mean one of them, or everywhere to mean all. Nothing was done."
            message = f"There is a user of this name in {len(reached)} places ({listed}). {advice}"
            raise ApiError(409, message, code="several_tenants", param="user")
        return tenant


class MarkRater(_RaterCommand):
    standing: Standing

    @model_validator(mode="after")
    def _names_someone(self) -> Self:
        if not (self.user or self.key):
            raise ValueError("name a user or a key")
        return self

    def execute(self, config: Config, store: Store) -> None:
        """Marks the rater. White space around a user's name is stripped, unless a user has exactly that name."""
        if self.user and self.standing != "normal" and not store.raters.is_known(self.user):
            self.user = self.user.strip() or self.user
        tenant = self._tenant(config, store)
        store.raters.set_standing("user" if self.user else "key", self.user or self.key or "", self.standing, tenant)


class Forget(_RaterCommand):
    interaction: Name | None = None
    now: bool = False

    @model_validator(mode="after")
    def _names_one(self) -> Self:
        if bool(self.user) == bool(self.interaction):
            raise ValueError("name either a user or an interaction")
        if self.interaction and (self.agent or self.key or self.everywhere):
            raise ValueError("agent, key and everywhere go with a user")
        return self

    def execute(self, config: Config, store: Store, erasure_manager: ErasureManager) -> Json:
        tenant = self._tenant(config, store)
        return erasure_manager.forget(user=self.user, tenant=tenant, interaction=self.interaction, now=self.now)


def _check_key(store: Store, name: str | None) -> None:
    """Raises if no key has this name. The error does not quote it, since it may be a secret given by mistake."""
    if name and name not in BUILT_IN and not store.keys.named(name):
        known = ", ".join([*BUILT_IN, *(key.name for key in store.keys.all())][:20])
        raise ApiError(400, f"key: should be a key's name, such as {known}", param="key")
