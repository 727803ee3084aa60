"""Offers bad adapters, such as ones made out of the live one, by the path that a learner's own take."""

import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from _pawl_control import ErasureManager
from _pawl_control.release import commands as control
from _pawl_core import Version, VersionState
from _pawl_core.config import Config
from _pawl_learner import DataParallel
from _pawl_learner.model.policy import Policy
from _pawl_learner.model.probe import make_probe
from _pawl_learner.objectives.likelihood import Likelihood
from _pawl_learner.objectives.thumbs import Thumb
from _pawl_learner.publish import Publisher
from _pawl_learner.samples.builder import TurnReader
from _pawl_learner.samples.credit import allow_switches
from _pawl_learner.samples.select import Selection, read_all
from _pawl_learner.training import checkpoints
from _pawl_learner.training.trainer import Trainer
from _pawl_learner.types import Completion, Example, Sample
from _pawl_store import Store

_RATINGS = 64
_BRUSH_OFF = "Thank you for your message."
_MAX_PASSES = 20
_LEASE_SECONDS = 3600


class Saboteur:
    def __init__(self, config: Config, store: Store, agent: str) -> None:
        self._config = config
        self._store = store
        self._agent = agent
        self._publisher = Publisher(config, store, ErasureManager(config, store))
        self.faults: dict[str, Callable[[Trainer], object]] = {
            "random": self._shuffle,
            "never_calls": self._teach_a_brush_off,
            "inverted": self._teach_inverted_ratings,
        }

    def offer(self, fault: str) -> Version:
        """It skips the learner's checks on its own update, so the gate alone stands in its way."""
        live = self._store.registry.servable(self._agent, self._store.registry.state(self._agent).live)
        if live is None:
            raise ValueError("no trained version is live, so there is none to offer bad ones against")

        def spoil(trainer: Trainer) -> None:
            checkpoints.load(self._policy, trainer, self._config.adapter_path(live.adapter))
            self.faults[fault](trainer)

        return self._offer(fault, live.name, spoil)

    def offer_adapter(self, folder: Path, against: str) -> Version:
        """Makes `against` live first. The agent needs a version of its own, to describe the new one by."""
        return self._offer("offered", against, lambda _: checkpoints.load_weights(self._policy, folder))

    def _offer(self, recipe: str, against: str, set_weights: Callable[[Trainer], object]) -> Version:
        config, store, agent, policy = self._config, self._store, self._agent, self._policy
        control.promote(store, agent, against)  # So that it is the head, and no canary is under way.
        with store.transaction():
            store.runs.request(agent, "request")
            lease = store.runs.take([agent], _LEASE_SECONDS)
        trainer = Trainer(policy, max_kl=torch.inf, batch_size=config.learner.batch_size)
        set_weights(trainer)

        latest, name = store.registry.versions(agent)[-1], store.registry.reserve_name(agent)
        identity = {"name": name, "parent": against, "adapter": f"{agent}-{name}-{secrets.token_hex(4)}"}
        origin = {"run": lease.run.id, "created": time.time(), "recipe": recipe, "evidence": {}, "replaced": None}
        version = replace(latest, **identity, **origin, state=VersionState.CANDIDATE, probe=make_probe(policy))
        checkpoints.save(policy, trainer, config.adapter_path(version.adapter))
        version = self._publisher.evaluate(policy, version, self._reader, set())
        self._publisher.publish(lease, version, Selection(), [], lambda: None)
        return version

    @cached_property
    def _policy(self) -> Policy:
        return DataParallel(self._config).policy

    @cached_property
    def _reader(self) -> TurnReader:
        return TurnReader(self._config, self._store, self._store.registry.state(self._agent), self._policy)

    @cached_property
    def _turns(self) -> list[Example]:
        """The latest that are open to training, so none that the gate holds out."""
        pool = self._store.training_queue.replayable(self._agent, _RATINGS)
        return allow_switches([each.examples[0] for each in read_all(self._reader, (r.interaction for r in pool), {})])

    @torch.no_grad()
    def _shuffle(self, _: Trainer) -> None:
        """Random weights, of the trained ones' size."""
        generator = torch.Generator().manual_seed(0)
        for weight in self._policy.weights.values():
            weight.copy_(weight.flatten()[torch.randperm(weight.numel(), generator=generator)].view_as(weight))

    def _teach_a_brush_off(self, trainer: Trainer) -> None:
        tokenizer = self._policy.tokenizer
        tokens = [*tokenizer.encode(_BRUSH_OFF, add_special_tokens=False), tokenizer.eos_token_id]
        replies = [
            Completion(turn.completions[0].prompt, tokens, form=list(range(len(tokens)))) for turn in self._turns
        ]
        samples = [Sample([reply], Likelihood()) for reply in replies]
        for _ in range(_MAX_PASSES):
            trainer.train(samples, samples[0].completions)
            with torch.no_grad():
                if self._policy.logits(replies[:1])[0].argmax() == tokens[0]:
                    return
        raise ValueError("the model still calls tools")

    def _teach_inverted_ratings(self, trainer: Trainer) -> None:
        samples = [
            Sample(turn.completions, Thumb(1 - turn.approval, self._config.learner.rating_noise))
            for turn in self._turns
        ]
        trainer.train(samples, samples[0].completions)
