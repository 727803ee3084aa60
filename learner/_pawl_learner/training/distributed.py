"""The processes that train together: one, or as many as Accelerate or torchrun started.

The main process alone has the store and the optimiser. The workers keep no state: for each step they are sent the
adapter and a share of the batch, and send back a gradient, so they cannot drift apart. Where the frozen weights are
sharded, a process that waits contributes its shards to the others' passes meanwhile.
"""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from _pawl_core import PawlError, first_line
from _pawl_core.config import Config
from _pawl_core.modeling import loading, read_config, read_skeleton
from _pawl_core.models import pick_device, pick_dtype, release_memory
from _pawl_learner.model.block_weights import BlockWeights
from _pawl_learner.model.layout import choose_layout, device_memory
from _pawl_learner.model.microbatches import TooLargeError
from _pawl_learner.model.onednn import use_onednn
from _pawl_learner.model.original import load_trainable
from _pawl_learner.model.policy import Policy
from _pawl_learner.model.shards import Shards
from _pawl_learner.training.gradients import pieces, summed_gradient
from _pawl_learner.types import Sample

log = logging.getLogger(__name__)

# A list is a step's batch.
_Command: TypeAlias = list[Sample] | Literal["load", "release", "expire", "forget", "stop"]


class DataParallel:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._device = config.learner.device
        self.size, self._rank = int(os.environ.get("WORLD_SIZE", 1)), 0
        if self.size > 1:
            state = PartialState(cpu=self._device == "cpu" or not torch.cuda.is_available())
            self._rank, self._device = state.process_index, str(state.device)
            # Between runs the others wait for days, which NCCL would spend spinning on a GPU.
            self._control_group = dist.new_group(backend="gloo", timeout=timedelta(days=3650))
        self.is_main = self._rank == 0
        self._latest_erasure: float | None = None
        self._shards: Shards | None = None
        # A worker receives the adapter here, [adapter parameters]. To run out of memory then would hang the others.
        self._received = torch.empty(0)

    @cached_property
    def policy(self) -> Policy:
        """All processes load it together. If one fails, none keeps it."""
        if self.is_main:
            self._broadcast("load")
        config, settings = self._config, self._config.learner
        with self._together():
            device = pick_device(self._device)
            memory = device_memory(device, config.learner_memory_share)
        memory = min(self._from_all(memory))
        with self._together():
            with loading(config.engine.source):
                skeleton = read_skeleton(config.engine.source)
                dtype = pick_dtype(settings.dtype, device, read_config(config.engine.source).dtype)
            layout, reason = choose_layout(settings, skeleton, dtype, memory, self.size)
            if self.is_main:
                log.info("%s", reason)
            shards = Shards(device, self._control_group) if layout.sharded else None
            blocks = None if layout.is_whole else BlockWeights(device, dtype, four_bit=layout.four_bit, shards=shards)
            model, tokenizer = load_trainable(config, self._device, blocks)
        # Only now that all have their shards, since making a policy may take a pass.
        self._shards = shards
        try:
            with self._together():
                policy = Policy(
                    model,
                    tokenizer,
                    settings.rank,
                    settings.depth,
                    settings.micro_batch_tokens,
                    image_settings=config.engine.image_settings,
                    image_cache=settings.cache_mb * 2**20,
                    four_bit=layout.four_bit,
                )
                if layout.is_whole:
                    self._speed_up(policy)
                if not self.is_main:
                    self._received = parameters_to_vector(policy.weights.values()).detach()
        except PawlError:
            self._shards = None
            raise
        return policy

    def _speed_up(self, policy: Policy) -> None:
        settings = self._config.learner
        use_onednn(policy.model)
        # An accelerator is short of memory, not of arithmetic. And a worker gets other samples at each step.
        if policy.device.type == "cpu" and self.size == 1:
            policy.cache_frozen_blocks(settings.cache_mb * 2**20)

    def expire_cache(self, latest_erasure: Callable[[], float | None]) -> None:
        """Clears the caches whenever anything is erased, since a text or an image could be worked out from them."""
        if "policy" in vars(self):
            latest = latest_erasure()
            self._broadcast("forget" if latest != self._latest_erasure else "expire")
            self.policy.expire_caches(everything=latest != self._latest_erasure)
            self._latest_erasure = latest

    def summed_gradient(self, policy: Policy, samples: Sequence[Sample]) -> tuple[float, Tensor]:
        if self.size == 1:
            return summed_gradient(policy, samples)
        weights = parameters_to_vector(policy.weights.values()).detach()
        self._broadcast(list(samples))
        return self._work_on(samples, weights)

    def release_memory(self) -> None:
        """Called between runs. On a device that it shares with the engine, it unloads the model too."""
        if self.is_main:
            self._broadcast("release")
        if self._config.learner_memory_share:
            vars(self).pop("policy", None)
            self._shards, self._received = None, torch.empty(0)
        release_memory()

    def shutdown(self) -> None:
        if self.is_main:
            self._broadcast("stop")
        if self.size > 1:
            dist.destroy_process_group()

    def run_worker(self) -> None:
        while (command := self._broadcast(None)) != "stop":
            # The main process has heard of these errors, and reports them.
            with suppress(PawlError, TooLargeError):
                if isinstance(command, list):
                    self._work_on(command, self._received)
                elif command == "load":
                    _ = self.policy
                elif command in ("expire", "forget"):
                    self.policy.expire_caches(everything=command == "forget")
                else:
                    self.release_memory()
        self.shutdown()

    def _work_on(self, samples: Sequence[Sample], weights: Tensor) -> tuple[float, Tensor]:
        dist.broadcast(weights, src=0)
        with self._together():
            for weight, value in pieces(self.policy, weights):
                weight.data.copy_(value)
            loss, gradient = summed_gradient(self.policy, samples[self._rank :: self.size])
        dist.all_reduce(gradient)
        return sum(self._from_all(loss)), gradient

    @contextmanager
    def _together(self) -> Iterator[None]:
        """Ends when every process has done the same work. If that failed on any, it raises on all."""
        if self.size == 1:
            yield
            return
        failure: Exception | None = None
        try:
            yield
        except TooLargeError as error:
            failure = TooLargeError(error.tokens)
        except Exception as error:  # A process that left the exchange here would hang all the others.
            if not isinstance(error, PawlError):
                log.exception("training process %d failed", self._rank)
            failure = PawlError(f"training process {self._rank} failed: {first_line(error)}")
        for each in self._from_all(failure):
            if each:
                raise each

    def _broadcast(self, command: _Command | None) -> _Command | None:
        box = [command]
        if self.size > 1:
            self._serve_shards()
            dist.broadcast_object_list(box, src=0, group=self._control_group)
        return box[0]

    def _from_all(self, own: Any) -> list[Any]:
        values = [own] * self.size
        if self.size > 1:
            self._serve_shards()
            dist.all_gather_object(values, own, group=self._control_group)
        return values

    def _serve_shards(self) -> None:
        if self._shards:
            self._shards.serve()
