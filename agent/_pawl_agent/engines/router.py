"""Says which version answers a request, in step with the registry and the other gateways."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from hashlib import blake2b

import orjson

from _pawl_agent.engines.pool import ReplicaPool
from _pawl_core import BASE, TEACHER, Canary, Interaction, StoreUnavailableError, Version, VersionState
from _pawl_core.config import Config
from _pawl_store import GatewayPresence, Match, Store

# A gateway that is silent for this long is taken to be gone.
PRESENCE_SECONDS = 5

_REMEMBERED_ADAPTERS = 256
_NO_LEASE = nullcontext()


def is_in_share(store: Store, canary_id: str, share: float, interaction: Interaction) -> bool:
    """Draws the conversation's side in a canary. The hash is keyed, since a client may name its conversations."""
    digest = store.subjects.of("side", canary_id, interaction.key, interaction.user, interaction.conversation)
    return int(digest, 16) < share * 16.0 ** len(digest)


class Router:
    def __init__(
        self, config: Config, store: Store, pool: ReplicaPool, servers_down: Callable[[], list[str]] = list
    ) -> None:
        self._servers_down = servers_down
        self._config = config
        self._store = store
        self._pool = pool
        self.id = secrets.token_hex(8)
        identity = [config.engine.model, sorted(config.engine.replicas), sorted(config.agents)]
        self.pool_id = blake2b(orjson.dumps(identity), digest_size=8).hexdigest()
        self.live: dict[str, Version] = {}
        # By agent, the version of an earlier base model that serves until one of `engine.model` has passed.
        self.outgoing: dict[str, Version] = {}
        self.staged: list[Version] = []
        # By agent, the canaries whose probe has passed. A version of None is the base model.
        self.canaries: dict[str, tuple[Canary, Version | None]] = {}
        # By agent, the version whose replies are compared in shadow.
        self.students: dict[str, Version] = {}
        self.is_leader = False
        # Why the store could not be read or written when it was last tried.
        self.store_problem: str | None = None
        self.others: list[GatewayPresence] = []
        self._in_flight: Counter[str] = Counter()  # requests in flight, by adapter
        self._last_used: dict[str, float] = {}
        self._announced: object = None
        self._announced_at = 0.0
        self._refreshing = asyncio.Lock()

    async def find(self, agent: str, name: str) -> Version | None:
        """Returns the version that a request names, or None for the base model."""
        return None if name == BASE else await asyncio.to_thread(self._store.registry.ask_for, agent, name)

    def answering(self, agent: str) -> Version | None:
        return self.live.get(agent) or self.outgoing.get(agent)

    def choose_version(self, interaction: Interaction, parent: Match | None) -> tuple[Version | None, str | None]:
        """Returns the version for a request that names none, and the id of the canary in which it counts.

        A conversation keeps the version that it began with, so long as that has traffic, and counts only in the canary
        that it began in.
        """
        agent = interaction.agent
        live = self.answering(agent)
        if agent not in self.canaries or self.canaries[agent][0].by_parts:
            return live, None
        canary, canary_version = self.canaries[agent]
        if parent:
            began_with = BASE if parent.version == TEACHER else parent.version
            version = canary_version if began_with == canary.version else live
            return version, canary.id if parent.canary == canary.id else None
        return canary_version if self.is_in_share(canary, interaction) else live, canary.id

    def is_in_share(self, canary: Canary, interaction: Interaction) -> bool:
        return is_in_share(self._store, canary.id, canary.share, interaction)

    def serving(self) -> list[Version]:
        return [*self.live.values(), *(version for _, version in self.canaries.values() if version)]

    def lease(self, version: Version | None) -> AbstractContextManager[None]:
        """Keeps a version from being unloaded, from an interaction's first step to its last."""
        return self._lease(version.adapter) if version else _NO_LEASE

    @contextmanager
    def _lease(self, adapter: str) -> Iterator[None]:
        self._in_flight[adapter] += 1
        self._last_used.pop(adapter, None)
        self._last_used[adapter] = time.time()
        if len(self._last_used) > _REMEMBERED_ADAPTERS:
            del self._last_used[next(iter(self._last_used))]
        try:
            yield
        finally:
            self._in_flight[adapter] -= 1
            if not self._in_flight[adapter]:
                del self._in_flight[adapter]

    def presence(self) -> GatewayPresence:
        return GatewayPresence(
            id=self.id,
            pool=self.pool_id,
            live={agent: version.adapter for agent, version in self.live.items()}
            | {
                f"{agent}@canary": version.adapter if version else BASE for agent, (_, version) in self.canaries.items()
            },
            busy=list(self._in_flight),
            last_used=dict(self._last_used),
            proven={replica.name: sorted(replica.proven) for replica in self._pool.replicas},
            problems={replica.name: replica.problem for replica in self._pool.replicas if replica.problem},
            starting=[replica.name for replica in self._pool.replicas if replica.is_starting],
            servers_down=self._servers_down(),
        )

    async def refresh(self) -> None:
        """Sends new requests to the registry's live versions, and tells the other gateways where this one stands."""
        async with self._refreshing:
            try:
                await self._refresh()
                self.store_problem = None
            except StoreUnavailableError as error:
                self.store_problem = str(error)
                raise

    async def refresh_everywhere(self, agent: str) -> None:
        """Returns once every gateway of the pool sends the agent's new requests where this one does, or is gone."""
        while True:
            await self.refresh()
            own = self.presence().live
            peers = [other.live for other in self.others if other.pool == self.pool_id]
            if all(peer.get(arm) == own.get(arm) for peer in peers for arm in (agent, f"{agent}@canary")):
                return
            await asyncio.sleep(0.05)

    async def leave(self) -> None:
        await asyncio.to_thread(self._store.gateways.leave, self.id)

    async def _refresh(self) -> None:
        versions, canaries, present = await asyncio.to_thread(self._read)
        live = (each for each in versions if each.state is VersionState.LIVE and each.agent in self._config.agents)
        old = [each for each in live if each.base_model != self._config.engine.model]
        self.outgoing = {each.agent: each for each in old if await self._is_kept(each)}
        self._follow(versions, canaries, present)
        own = self.presence()
        news = own.live, own.proven, own.problems
        overdue = time.monotonic() > self._announced_at + PRESENCE_SECONDS / 4
        if overdue or self._announced != news:
            await asyncio.to_thread(self._store.gateways.announce, own, PRESENCE_SECONDS)
            self._announced, self._announced_at = news, time.monotonic()

    async def _is_kept(self, old: Version) -> bool:
        """Whether a version of an earlier base model still serves. An engine that is down changes nothing."""
        registry, replicas = self._store.registry, self._pool.replicas if self._config.engine.urls else []
        if self._announced is None:  # No request may be answered before this is known.
            await asyncio.gather(*(replica.check() for replica in replicas))
        is_kept = await asyncio.to_thread(registry.outgoing, old.agent) is not None
        if is_kept:
            is_listed = not all(replica.lacks(old.base_model) for replica in replicas)
        else:
            is_listed = any(old.base_model in (replica.models or ()) for replica in replicas)
        if is_listed != is_kept and (self.is_leader or self._announced is None):
            await asyncio.to_thread(registry.keep_old_model, old, is_listed=is_listed)
            return is_listed
        return is_kept

    def _read(self) -> tuple[list[Version], dict[str, Canary], list[GatewayPresence]]:
        # Gateways are read last: a passed probe is announced before its version gets traffic, so none is missed.
        return self._store.registry.in_traffic(), self._store.registry.canaries(), self._store.gateways.present()

    def _follow(self, versions: list[Version], canaries: dict[str, Canary], present: list[GatewayPresence]) -> None:
        ours = [v for v in versions if v.agent in self._config.agents and v.base_model == self._config.engine.model]
        self.live = {version.agent: version for version in ours if version.state is VersionState.LIVE}
        self.staged = [version for version in ours if version.state is VersionState.STAGED]
        in_canary = {(version.agent, version.name): version for version in ours if version.state is VersionState.CANARY}
        self.canaries = {
            agent: (canary, in_canary.get((agent, canary.version)))
            for agent, canary in canaries.items()
            if agent in self._config.agents and (canary.version == BASE or (agent, canary.version) in in_canary)
        }
        self.students = {agent: v for agent, (canary, v) in self.canaries.items() if v and canary.by_parts}
        self.students |= {version.agent: version for version in ours if version.state is VersionState.SHADOW}
        self.is_leader = next((each.id for each in present if each.pool == self.pool_id), None) == self.id
        self.others = [each for each in present if each.id != self.id]
        peers = [other for other in self.others if other.pool == self.pool_id]
        for replica in self._pool.replicas:
            replica.proven_by_peers = {adapter for peer in peers for adapter in peer.proven.get(replica.name, ())}
