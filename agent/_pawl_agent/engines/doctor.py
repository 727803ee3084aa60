"""Tries each thing that Pawl needs of an engine, and says how to fix what fails."""

from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

from _pawl_agent.engines.client import NEUTRAL_SAMPLING, EngineClient, EngineRefusalError, model_problem
from _pawl_agent.engines.parser_checks import KnownModel, ParserChecks
from _pawl_core import ApiError, Json, logprob_distance
from _pawl_core.config import EngineConfig

NEEDS_LEARN = "install Pawl with its extra `learn`, or run this where the learner runs"

_MESSAGES: list[Json] = [{"role": "user", "content": "What is the weather in Paris? Use the tool."}]
# In nats. Two passes over the same prompt differ by less than this.
_NOISE = 0.02


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "failed", "skipped"]
    detail: str = ""


def finding(check: str, problem: str | None, detail: str = "") -> Finding:
    return Finding(check, "failed", problem) if problem else Finding(check, "ok", detail)


@dataclass(frozen=True)
class EngineDoctor:
    client: EngineClient
    config: EngineConfig
    # The learner's chat template and tokenizer, and the path of a random adapter as the engine should see it.
    render: Callable[[list[Json]], list[int]] | None
    adapter: PurePath | None
    model: KnownModel | None = None

    async def findings(self) -> AsyncGenerator[Finding]:
        try:
            await self.client.check_health()
            problem = model_problem(self.client.name, await self.client.models(), self.config.model)
            yield finding("engine", problem, f"serves {self.config.model}")
            if problem:
                return
            reply = await self._chat()
            yield self._token_ids(reply)
            yield await self._logprobs(reply)
            yield self._tokenizer(reply)
            parsers = ParserChecks(self._chat, self.model, self.config.context_tokens)
            yield Finding("tool parser", *await parsers.tool_parser())
            yield Finding("reasoning parser", *await parsers.reasoning_parser())
            for each in await self._adapters(reply):
                yield each
        except ApiError as error:
            yield finding("engine", str(error))

    async def _chat(self, **fields: object) -> Json:
        request = {"model": self.config.model, "messages": _MESSAGES, "max_tokens": 1, "return_token_ids": True}
        return await self.client.complete(NEUTRAL_SAMPLING | request | {"logprobs": True, "top_logprobs": 5} | fields)

    def _token_ids(self, reply: Json) -> Finding:
        given = reply.get("prompt_token_ids") and reply["choices"][0].get("token_ids")
        advice = "it ignores return_token_ids, so nothing that it serves can be learned from; upgrade vLLM"
        return finding("token ids", None if given else advice)

    async def _logprobs(self, reply: Json) -> Finding:
        plain, cooled = top_logprobs(reply), top_logprobs(await self._chat(temperature=0.5))
        if not plain or len(plain) != len(cooled):
            return finding("logprobs", "it gives no top logprobs; check vLLM's --max-logprobs and --logprobs-mode")
        mode = "processed" if logprob_distance(plain, cooled) > 10 * _NOISE else "raw"
        advice = f'they are {mode}; set engine.logprobs_mode = "{mode}", or change vLLM\'s --logprobs-mode'
        return finding("logprobs", advice if mode != self.config.logprobs_mode else None, mode)

    def _tokenizer(self, reply: Json) -> Finding:
        if self.render is None:
            return Finding("tokenizer", "skipped", NEEDS_LEARN)
        if not reply.get("prompt_token_ids"):
            return Finding("tokenizer", "skipped", "the engine gives no token ids")
        advice = (
            "it renders a prompt as other tokens than the learner; give vLLM --tokenizer-mode hf, and drop any "
            "--tokenizer, --chat-template or --default-chat-template-kwargs of your own"
        )
        return finding("tokenizer", None if reply["prompt_token_ids"] == self.render(_MESSAGES) else advice)

    async def _adapters(self, base_reply: Json) -> list[Finding]:
        checks = ("adapter loading", "shared path", "rank")
        if self.adapter is None:
            return [Finding(check, "skipped", NEEDS_LEARN) for check in checks]
        name = self.adapter.name
        try:
            await self.client.load_adapter(name, str(self.adapter))
        except EngineRefusalError as refusal:
            fault, advice = self.client.load_failure(refusal, self.adapter)
            return [finding(fault, advice), *(Finding(c, "skipped", f"after {fault}") for c in checks if c != fault)]
        try:
            adapted, base = top_logprobs(await self._chat(model=name)), top_logprobs(base_reply)
        finally:
            with suppress(ApiError):
                await self.client.unload_adapter(name)
        has_effect = len(adapted) == len(base) > 0 and logprob_distance(adapted, base) > _NOISE
        advice = "it loads an adapter but answers as before; check that this vLLM has LoRA for the model"
        return [finding(checks[0], None if has_effect else advice), *(Finding(check, "ok") for check in checks[1:])]


def top_logprobs(reply: Json) -> list[float]:
    """Returns the first token's top logprobs, sorted and without their tokens, since near ties come in either order."""
    try:
        entries = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        return sorted((entry["logprob"] for entry in entries), reverse=True)
    except (LookupError, TypeError):
        return []
