"""Starts an episode part of the way through another."""

from collections import deque
from collections.abc import Sequence

import orjson

from _pawl_agent import EngineCall, OnChunk
from _pawl_core import Json, Step, Version


class Fork:
    """Replays an earlier episode's first steps in place of the engine. Their tools run again in the new world."""

    def __init__(self, engine: EngineCall, steps: Sequence[Step]) -> None:
        self._engine = engine
        self._steps = deque(steps)

    async def chat(self, version: Version | None, body: Json, replica: str | None, on_chunk: OnChunk) -> None:
        if self._steps and self._steps[0].messages == body["messages"]:
            step = self._steps.popleft()
            return await on_chunk(step.replica or "", _as_reply(step))
        # If this world's tools answered differently, the remaining steps were sampled for another prompt.
        self._steps.clear()
        return await self._engine(version, body, replica, on_chunk)


def _as_reply(step: Step) -> bytes:
    choice = {
        "message": {"content": step.content, "reasoning": step.reasoning, "tool_calls": step.tool_calls},
        "token_ids": step.token_ids,
        "logprobs": {"content": [{"logprob": logprob} for logprob in step.logprobs]},
        "finish_reason": step.finish_reason,
    }
    return orjson.dumps({"prompt_token_ids": step.prompt_token_ids, "usage": step.usage, "choices": [choice]})
