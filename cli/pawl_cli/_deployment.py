"""What the operator's commands share. They work on the store, so they do not need Pawl to be running."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import click
from pydantic import BaseModel, ValidationError
from rich.console import Console
from rich.table import Table

from _pawl_control.release import MoveTraffic
from _pawl_core import PawlError, describe_invalid
from _pawl_core.config import Config, load_config
from _pawl_store import SQLITE_FILE, Store, unix_user

Order = TypeVar("Order", bound=BaseModel)


@dataclass(frozen=True)
class Deployment:
    config: Config
    store: Store

    @property
    def is_served(self) -> bool:
        return any(not each.id.startswith("visitor-") for each in self.store.gateways.present())

    def agent(self, name: str | None) -> str:
        agents = self.config.agents
        if name is None and len(agents) == 1:
            return next(iter(agents))
        if name is None or name not in agents:
            problem = "name one" if name is None else f"there is no agent {name!r}"
            raise PawlError(f"--agent: {problem}; there are {', '.join(agents)}")
        return name

    def agent_and_version(self, agent: str | None, version: str | None) -> tuple[str, str | None]:
        """A version may be given as `agent@v3`."""
        owner, _, name = (version or "").rpartition("@")
        return self.agent(owner or agent), name or None

    def lift_command(self, agent: str, quarantine_id: str) -> str:
        return f"pawl quarantine --lift {quarantine_id}" + f" --agent {agent}" * (len(self.config.agents) > 1)

    def move_traffic(self, agent: str, route: str, order: MoveTraffic) -> None:
        """Through a gateway if there is one, which first proves the version on an engine."""
        order = order.bound(self.store, agent)
        if not self.is_served:
            return order.execute(self.config, self.store, agent)
        from pawl_clients._apps import ClientError, GatewayClient

        async def send(key: str | None) -> None:
            async with GatewayClient(self.config.url, admin_key=key) as gateway:
                with gateway.plain_errors():
                    await gateway.order(f"/agents/{agent}/{route}", **order.model_dump())

        try:
            # A rollback must not wait for someone to find an admin key.
            with self.store.keys.borrowed() if self.store.keys.exist() else nullcontext() as key:
                return asyncio.run(send(key))
        except ClientError as error:
            raise PawlError(str(error)) from error

    def wait_until_unserved(self, adapters: set[str]) -> None:
        while any(adapters.intersection(gateway.live.values()) for gateway in self.store.gateways.present()):
            time.sleep(0.05)


@contextmanager
def open_deployment(
    config_file: Path | None, *, audited: bool = False, may_create: bool = False
) -> Iterator[Deployment]:
    config = load_config(config_file)
    # Or an order given from the wrong folder would seem to succeed, on a new and empty store.
    if not (may_create or config.store.url or Path(config.data_dir, SQLITE_FILE).exists()):
        raise PawlError(f"there is no store in {config.data_dir}; run `pawl up` first, or give --config")
    with closing(Store(config)) as store, _in_the_audit_log(store) if audited else nullcontext():
        yield Deployment(config, store)


@contextmanager
def _in_the_audit_log(store: Store) -> Iterator[None]:
    context, outcome = click.get_current_context(), "failed"
    fields = {name: value for name, value in context.params.items() if name not in ("config_file", "as_json")}
    command = context.command_path.removeprefix(context.find_root().command_path)
    entry = store.audit.begin(unix_user(), f"pawl{command}", fields)
    try:
        yield
        outcome = "done"
    finally:
        store.audit.end(entry, outcome)


def checked(kind: type[Order], **fields: Any) -> Order:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        key, message = describe_invalid(error.errors())
        option = {"name": "NAME", "rated_before": "--at"}.get(key, f"--{key.replace('_', '-')}")
        raise PawlError(option + message.removeprefix(key) if key else message) from None


def local_time(moment: float) -> str:
    return datetime.fromtimestamp(moment).strftime("%Y-%m-%d %H:%M")


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Users choose their own names, so nothing in a cell may act on the terminal."""
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(text if text.isprintable() else ascii(text) for text in map(str, row)))
    Console(markup=False, emoji=False, highlight=False).print(table)
