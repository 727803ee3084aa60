"""Sends the weights in training to the engines, as short-lived adapters that serve no client."""

import secrets
import shutil
import time
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial

from _pawl_core import BASE, Version, VersionState
from _pawl_core.config import Config
from _pawl_learner.model.policy import Policy
from _pawl_learner.model.probe import make_probe
from _pawl_learner.training import checkpoints
from _pawl_learner.training.trainer import MIN_EFFECT
from pawl_environments._rollouts import RolloutRunner


class Snapshots:
    def __init__(self, config: Config, agent: str, runner: RolloutRunner, policy: Policy) -> None:
        self._config = config
        self._agent = agent
        self._runner = runner
        self._policy = policy
        # No agent's name has a plus in it.
        self._prefix = f"practice+{agent}+"
        self._held: dict[str, ExitStack] = {}
        # An agent has one learner at a time, so any that exist were left by one that was killed.
        for leftover in config.adapter_path("").glob(f"{self._prefix}*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def take(self) -> Version | None:
        """Saves the present weights as an adapter. Returns None, for the base model, while they have no effect."""
        probe = make_probe(self._policy)
        if not probe.effect >= MIN_EFFECT:
            return None
        adapter, model = self._prefix + secrets.token_hex(4), self._config.engine.model
        version = Version(
            self._agent, "practice", BASE, VersionState.CANDIDATE, adapter, model, "", "", {}, probe, "", time.time()
        )
        folder, held = self._config.adapter_path(adapter), self._held.setdefault(adapter, ExitStack())
        checkpoints.save(self._policy, None, folder)
        held.callback(shutil.rmtree, folder, ignore_errors=True)
        held.enter_context(self._runner.guest_pool.holding(version))
        held.callback(lambda: self._runner.start(partial(self._runner.guest_pool.unload, version)).result())
        return version

    def keep_only(self, in_use: Collection[Version | None]) -> None:
        for adapter in self._held.keys() - {version.adapter for version in in_use if version}:
            self._held.pop(adapter).close()

    def close(self) -> None:
        self.keep_only([])
