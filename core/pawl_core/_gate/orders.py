"""The operator's orders as they arrive, by a route or a command, checked before anything is done."""

from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from pawl_core._config import Config
from pawl_core._errors import ApiError
from pawl_core._gate import control
from pawl_core._moments import read_moment
from pawl_core._records import Json
from pawl_core._store import Store
from pawl_core._store.keys import BUILT_IN
from pawl_core._store.quarantines import Quarantine
from pawl_core._store.raters import Standing

Moment = Annotated[float, BeforeValidator(read_moment)]
Name = Annotated[str, Field(min_length=1)]


class _Order(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Promotion(_Order):
    version: str | None = None
    canary: bool = False

    def target(self, store: Store, agent: str) -> str:
        return self.version or control.newest(store, agent)

    def carry_out(self, config: Config, store: Store, agent: str, name: str) -> None:
        if self.canary:
            control.try_out(store, agent, name, config.gate.canary_share)
        else:
            control.promote(store, agent, name)


class Rollback(_Order):
    version: str | None = None
    keep_ratings: bool = False

    def target(self, store: Store, agent: str) -> str:
        return self.version or control.previous(store, agent)

    def carry_out(self, config: Config, store: Store, agent: str, name: str) -> None:
        control.roll_back(store, agent, name, f"the operator rolled back to {name}", keep_ratings=self.keep_ratings)


class Pinning(_Order):
    version: str | None = None

    def target(self, store: Store, agent: str) -> str:
        return self.version or store.registry.line(agent).live

    def carry_out(self, config: Config, store: Store, agent: str, name: str) -> None:
        with store.transaction():
            if name != store.registry.line(agent).live:
                control.promote(store, agent, name)
            control.pin(store, agent, pinned=True)


class Quarantining(_Order):
    since: Moment | None = None
    until: Moment | None = None
    tool: Name | None = None
    key: Name | None = None
    revision: Name | None = None
    reason: str | None = None

    @model_validator(mode="after")
    def _covers_some_and_not_all(self) -> Self:
        if not self.model_dump(exclude={"reason"}, exclude_none=True):
            raise ValueError("a quarantine needs since, until, tool, key or revision")
        if self.since is not None and self.until is not None and self.since > self.until:
            raise ValueError("since is later than until")
        return self

    def carry_out(self, store: Store, agent: str) -> Json:
        _check_key(store, self.key)
        store.quarantines.add(quarantine := Quarantine(agent, **self.model_dump()))
        return vars(quarantine) | {"interactions": len(store.quarantines.covered(quarantine.id))}


class Marking(_Order):
    user: Name | None = None
    key: Name | None = None
    standing: Standing

    @model_validator(mode="after")
    def _names_one(self) -> Self:
        if bool(self.user) == bool(self.key):
            raise ValueError("name either a user or a key")
        return self

    def carry_out(self, store: Store) -> None:
        _check_key(store, self.key)
        store.raters.set_standing("user" if self.user else "key", self.user or self.key or "", self.standing)


class Forgetting(_Order):
    user: Name | None = None
    interaction: Name | None = None
    now: bool = False

    @model_validator(mode="after")
    def _names_one(self) -> Self:
        if bool(self.user) == bool(self.interaction):
            raise ValueError("name either a user or an interaction")
        return self


def _check_key(store: Store, name: str | None) -> None:
    """Without quoting it, since a secret may have been given for its name."""
    if name and name not in BUILT_IN and not store.keys.named(name):
        known = ", ".join([*BUILT_IN, *(key.name for key in store.keys.all())][:20])
        raise ApiError(400, f"key: should be a key's name, such as {known}", param="key")
