"""Single engine calls through the agent loop. Every tool is offered as a client's, so none is run."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from pawl_agent._agents import Agent
from pawl_agent._hub import Hub
from pawl_agent._loop import AgentLoop
from pawl_agent._turn import Turn
from pawl_core._config import Config
from pawl_core._config.agents import AgentConfig
from pawl_core._errors import ApiError
from pawl_core._records import Json, Step, Version
from pawl_environments._arena import Arena
from pawl_environments._episodes import PRIORITY


@dataclass(frozen=True)
class Question:
    messages: list[Json]
    tools: list[Json]
    sampling: Json


def ask_all(config: Config, arena: Arena, version: Version | None, questions: Sequence[Question]) -> list[Step]:
    return [future.result() for future in _start(config, arena, version, questions)]


def ask_each(config: Config, arena: Arena, version: Version | None, questions: Sequence[Question]) -> list[Step | None]:
    """None for one that the engine refuses, as for being too long."""

    def answer(future: Future[Step]) -> Step | None:
        try:
            return future.result()
        except ApiError as error:
            if error.status == 400:
                return None
            raise

    return list(map(answer, _start(config, arena, version, questions)))


def _start(config: Config, arena: Arena, version: Version | None, questions: Sequence[Question]) -> list[Future[Step]]:
    async def ask(question: Question) -> Step:
        agent, sampling = Agent("", AgentConfig(max_steps=1), {}), question.sampling | {"priority": PRIORITY}
        turn = Turn(agent, version, question.messages, question.tools, sampling, stream=False)
        loop = AgentLoop(config.engine, arena.visitor.pool.chat, Hub({}, config.mcp.call_timeout))
        await loop.run(turn)
        return turn.steps[0]

    return [arena.start(partial(ask, question)) for question in questions]
