"""The engine's loop, on a thread of its own: schedule, run, sample."""

import asyncio
import logging
import queue
import threading
from collections.abc import AsyncGenerator
from random import Random

import torch
from torch import Tensor

from _pawl_core import ApiError, first_line
from _pawl_core.config import EngineConfig
from _pawl_core.models import load_model, release_memory, stop_token_ids
from _pawl_engine.embedded.lora import Adapter
from _pawl_engine.embedded.matcher import GrammarCompiler
from _pawl_engine.embedded.parsers import ReplyParsers
from _pawl_engine.embedded.prompts import PromptRenderer
from _pawl_engine.embedded.protocol import EngineRequest
from _pawl_engine.embedded.runner import ModelRunner
from _pawl_engine.embedded.sampling import sample
from _pawl_engine.embedded.scheduler import Scheduler
from _pawl_engine.embedded.sequence import Output, Sequence

log = logging.getLogger(__name__)

# The token budget of a step. A decoding request waits at most one step for other requests' prefill.
_CPU_STEP_TOKENS = 256
_ACCELERATOR_STEP_TOKENS = 2048


class Engine:
    def __init__(self, config: EngineConfig) -> None:
        model, self.tokenizer = load_model(config.source, config.device)
        text_config = model.config.get_text_config()
        self.model_name = config.model
        self.context_tokens = min(config.context_tokens, getattr(text_config, "max_position_embeddings", 2**31))
        self._arrivals: queue.SimpleQueue[Sequence | None] = queue.SimpleQueue()
        self._vocabulary_size = text_config.vocab_size
        self._stops = stop_token_ids(model, self.tokenizer)
        self.renderer = PromptRenderer(self.tokenizer, config.model, self.context_tokens)
        self.parsers = ReplyParsers(self.tokenizer)
        self._compiler = GrammarCompiler(self.tokenizer, self._vocabulary_size, self._stops)
        step_tokens = _CPU_STEP_TOKENS if model.device.type == "cpu" else _ACCELERATOR_STEP_TOKENS
        self._runner = ModelRunner(model, config.context_tokens, config.max_lora_rank)
        self._scheduler = Scheduler(config.context_tokens, step_tokens, share_prefixes=self._runner.pools_attention)
        release_memory()
        self.read_adapter = self._runner.lora.read
        self._thread = threading.Thread(target=self._loop, name="engine", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._arrivals.put(None)
        self._thread.join()

    async def prepare(
        self, request: EngineRequest, adapter: Adapter | None, prompt: list[int] | None = None
    ) -> Sequence:
        """A `prompt` of token ids takes the place of the request's messages."""
        if prompt and max(prompt) >= self._vocabulary_size:
            raise ApiError(400, "prompt holds a token that this model does not have.", param="prompt")
        if any(not 0 <= token < self._vocabulary_size for token in request.logit_bias):
            raise ApiError(400, "logit_bias names a token that this model does not have.", param="logit_bias")
        prompt = prompt or await asyncio.to_thread(self.renderer.render, request)
        matcher = None
        if request.has_grammar:
            in_thought = self.parsers.opens_thought(prompt)
            matcher = await asyncio.to_thread(self._compiler.matcher, request, in_thought=in_thought)
        return Sequence(
            request=request,
            adapter=adapter,
            tokens=prompt,
            prompt_length=len(prompt),
            max_length=min(len(prompt) + (request.token_limit or self.context_tokens), self.context_tokens),
            matcher=matcher,
            detokenizer=self.parsers.detokenizer(request),
            random=Random(request.seed),
            loop=asyncio.get_running_loop(),
        )

    async def generate(self, sequence: Sequence) -> AsyncGenerator[Output]:
        """The sequence is queued when this is first read, and cancelled when this is closed."""
        self._arrivals.put(sequence)
        try:
            while not isinstance(output := await sequence.outputs.get(), ApiError):
                yield output
                if output.finish_reason:
                    return
            raise output
        finally:
            sequence.cancelled = True

    @torch.inference_mode()
    def _loop(self) -> None:
        scheduler = self._scheduler
        while True:
            while not self._arrivals.empty() or not (scheduler.running or scheduler.waiting):
                if (sequence := self._arrivals.get()) is None:
                    return
                scheduler.add(sequence)
            try:
                if chunks := scheduler.schedule():
                    for sequence, logits in self._runner.run(chunks):
                        self._advance(sequence, logits)
            except (
                Exception
            ) as error:  # Such as running out of memory. The running requests fail, and the engine goes on.
                log.exception("a step failed")
                for sequence in scheduler.abandon_running():
                    sequence.emit(ApiError(500, f"The engine failed: {first_line(error)}"))

    def _advance(self, sequence: Sequence, logits: Tensor) -> None:
        try:
            token = sample(sequence, logits)
        except ApiError as error:
            self._scheduler.remove(sequence)
            sequence.emit(error)
            return
        sequence.tokens.append(token.id)
        # Nothing can follow the end of a grammar, whatever `ignore_eos` says.
        ended = token.id in self._stops and (sequence.matcher is not None or not sequence.request.ignore_eos)
        text = "" if ended else sequence.detokenizer.add(token.id)
        finish_reason = None
        if ended or sequence.detokenizer.stopped:
            finish_reason = "stop"
        elif len(sequence.tokens) >= sequence.max_length:
            finish_reason = "length"
        if finish_reason:
            text += sequence.detokenizer.flush()
            self._scheduler.remove(sequence)
        sequence.emit(Output(token, text, finish_reason))
