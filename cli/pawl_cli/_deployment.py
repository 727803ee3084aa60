"""What the operator's commands share. They work on the store, so they do not need Pawl to be running."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from _pawl_core import PawlError, describe_invalid

if TYPE_CHECKING:
    from pydantic import BaseModel

    from _pawl_control.playbooks import PromotePlaybook, RollBackPlaybook
    from _pawl_control.release import MoveTraffic
    from _pawl_core.config import Config
    from _pawl_store import Store

Command = TypeVar("Command", bound="BaseModel")

# Each gateway reads the playbooks every second.
_PLAYBOOK_SECONDS = 1.25


@dataclass(frozen=True)
class Deployment:
    config: "Config"
    store: "Store"

    @property
    def is_served(self) -> bool:
        """Whether a gateway is running. Processes that only borrow the engines announce themselves too."""
        return any(not each.id.startswith("guest-") for each in self.store.gateways.present())

    def agent(self, name: str | None) -> str:
        from _pawl_control import OTHER_MODELS, agent_name_for

        agents, name = self.config.agents, name and agent_name_for(name)
        # One request with a mistyped model is enough to add `OTHER_MODELS`.
        if name is None and len(own := agents.keys() - {OTHER_MODELS} or agents.keys()) == 1:
            return next(iter(own))
        if name is None or name not in agents:
            problem = "name one" if name is None else f"there is no agent {name!r}"
            raise PawlError(f"--agent: {problem}; there are {', '.join(agents)}")
        return name

    def logged_agent(self, name: str | None) -> str:
        """Like `agent`, and also takes a name that is not in the config, if requests were logged under it."""
        return name if name and self.store.trends.first_request(name) is not None else self.agent(name)

    def agent_and_version(self, agent: str | None, version: str | None) -> tuple[str, str | None]:
        """A version may be given as `agent@v3`."""
        owner, _, name = (version or "").rpartition("@")
        return self.agent(owner or agent), name or None

    def lift_command(self, agent: str, quarantine_id: str) -> str:
        return f"pawl quarantine --lift {quarantine_id}" + f" --agent {agent}" * (len(self.config.agents) > 1)

    def move_traffic(self, agent: str, route: str, command: "MoveTraffic") -> None:
        """Sends the command through a running gateway, which probes the version first, or else runs it here."""
        command = command.resolved(self.store, agent)
        if not self.is_served:
            return command.execute(self.config, self.store, agent)
        import asyncio

        from pawl_clients._apps import GatewayClient

        async def send(key: str | None) -> None:
            async with GatewayClient(self.config.url, admin_key=key) as gateway:
                with gateway.plain_errors():
                    await gateway.command(f"/agents/{agent}/{route}", **command.model_dump())

        # A rollback must not wait for someone to find an admin key.
        with self.store.keys.temporary_admin() if self.store.keys.exist() else nullcontext() as key:
            return asyncio.run(send(key))

    def move_prompt(self, agent: str, command: "PromotePlaybook | RollBackPlaybook") -> None:
        command.execute(self.config, self.store, agent)
        if self.is_served:
            time.sleep(_PLAYBOOK_SECONDS)

    def wait_until_unserved(self, adapters: set[str]) -> None:
        while any(adapters.intersection(gateway.live.values()) for gateway in self.store.gateways.present()):
            time.sleep(0.05)


@contextmanager
def open_deployment(
    config_file: Path | None, *, audited: bool = False, may_create: bool = False
) -> Iterator[Deployment]:
    from _pawl_control import add_discovered_agents
    from _pawl_core.config import load_config
    from _pawl_store import SQLITE_FILE, Store

    config = load_config(config_file)
    # Otherwise a command run in the wrong folder would seem to succeed, on a new and empty store.
    if not (may_create or config.store.url or Path(config.data_dir, SQLITE_FILE).exists()):
        raise PawlError(f"there is no store in {config.data_dir}; run `pawl up` first, or give --config")
    with closing(Store(config)) as store, _audit_entry(store) if audited else nullcontext():
        if hosted := store.hosted_agents.all():
            # `pawl up --upstream` needs no config file, and serves no starter agent.
            if (
                "agents" not in config.model_fields_set
                and not store.registry.state(next(iter(config.agents), "")).revision
            ):
                config.agents = {}
            add_discovered_agents(config, hosted)
        yield Deployment(config, store)


@contextmanager
def _audit_entry(store: "Store") -> Iterator[None]:
    from _pawl_store import unix_user

    context, outcome = click.get_current_context(), "failed"
    fields = {name: value for name, value in context.params.items() if name not in ("config_file", "as_json")}
    command = context.command_path.removeprefix(context.find_root().command_path)
    entry = store.audit.begin(unix_user(), f"pawl{command}", fields)
    try:
        yield
        outcome = "done"
    finally:
        store.audit.end(entry, outcome)


def parse_options(kind: type[Command], **fields: Any) -> Command:
    from pydantic import ValidationError

    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        key, message = describe_invalid(error.errors())
        option = {"name": "NAME", "rated_before": "--at"}.get(key, f"--{key.replace('_', '-')}")
        raise PawlError(option + message.removeprefix(key) if key else message) from None
