"""Single engine calls through the agent loop. Every tool is offered as a client's, so none is run."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from _pawl_agent import Agent, AgentLoop, McpHub, Turn
from _pawl_core import ApiError, Json, Step, Version
from _pawl_core.config import AgentConfig, Config
from pawl_environments._rollouts import PRIORITY, RolloutRunner


@dataclass(frozen=True)
class GenerationRequest:
    messages: list[Json]
    tools: list[Json]
    sampling: Json
    # Tokens for a thought, on top of the sampling settings' `max_tokens`.
    thought_tokens: int = 0


def generate_all(
    config: Config, runner: RolloutRunner, version: Version | None, requests: Sequence[GenerationRequest]
) -> list[Step]:
    return [future.result() for future in _start(config, runner, version, requests)]


def generate_each(
    config: Config, runner: RolloutRunner, version: Version | None, requests: Sequence[GenerationRequest]
) -> list[Step | None]:
    """Like `generate_all`, but gives None for a prompt that the engine refuses, as for being too long."""

    def answer(future: Future[Step]) -> Step | None:
        try:
            return future.result()
        except ApiError as error:
            if error.status == 400:
                return None
            raise

    return list(map(answer, _start(config, runner, version, requests)))


def _start(
    config: Config, runner: RolloutRunner, version: Version | None, requests: Sequence[GenerationRequest]
) -> list[Future[Step]]:
    async def ask(request: GenerationRequest) -> Step:
        sampling = request.sampling | {"priority": PRIORITY}
        if not request.thought_tokens:
            return await call(request, sampling)
        limit = sampling.pop("max_tokens") + request.thought_tokens
        try:
            return await call(request, sampling | {"max_tokens": limit})
        except ApiError as error:
            # vLLM refuses a limit that reaches past the context. With none, it stops there.
            if error.status != 400:
                raise
            return await call(request, sampling)

    async def call(request: GenerationRequest, sampling: Json) -> Step:
        agent = Agent("", AgentConfig(max_steps=1), {})
        turn = Turn(agent, version, request.messages, request.tools, sampling, stream=False, prompter=runner.prompter)
        loop = AgentLoop(config.engine, runner.guest_pool.pool.chat, McpHub({}, config.mcp.call_timeout))
        await loop.run(turn)
        return turn.steps[0]

    return [runner.start(partial(ask, request)) for request in requests]
