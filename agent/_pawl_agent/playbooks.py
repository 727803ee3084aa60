"""Keeps the playbooks that have traffic in memory, and chooses a request's."""

import asyncio

from _pawl_agent.engines.router import is_in_share
from _pawl_control.playbooks import FittedPlaybook, in_force
from _pawl_core import Interaction, Playbook, VersionState
from _pawl_core.config import Config
from _pawl_store import Match, Store


class PlaybookRouter:
    def __init__(self, config: Config, store: Store) -> None:
        self._config = config
        self._store = store
        self._serving: dict[tuple[str, VersionState], tuple[Playbook, FittedPlaybook]] = {}
        self._refreshing = asyncio.Lock()

    async def refresh(self) -> None:
        async with self._refreshing:
            self._serving = await asyncio.to_thread(self._read)

    def choose(self, interaction: Interaction, parent: Match | None) -> FittedPlaybook | None:
        """Returns its playbook, and notes that in it. A request that names a version is in no canary.

        As with weights, a conversation stays on the side that it began on, and counts only in the canary it began in.
        """
        chosen = self._serving.get((interaction.agent, VersionState.LIVE))
        if (on_trial := self._serving.get((interaction.agent, VersionState.CANARY))) and not interaction.pinned:
            playbook = on_trial[0]
            if parent:
                tries_it, counts = parent.playbook == playbook.name, parent.playbook_canary == playbook.canary
            else:
                tries_it, counts = is_in_share(self._store, playbook.canary or "", playbook.share, interaction), True
            interaction.playbook_canary = playbook.canary if counts else None
            chosen = on_trial if tries_it else chosen
        interaction.playbook = chosen[0].name if chosen else None
        return chosen[1] if chosen else None

    def _read(self) -> dict[tuple[str, VersionState], tuple[Playbook, FittedPlaybook]]:
        earlier = {(playbook.agent, playbook.name): fitted for playbook, fitted in self._serving.values()}
        found = {}
        for each in (each for each in self._store.playbooks.active() if each.state is not VersionState.PASSED):
            items = in_force(self._config, self._store, each)
            found[each.agent, each.state] = each, FittedPlaybook(items, earlier.get((each.agent, each.name)))
        return found
