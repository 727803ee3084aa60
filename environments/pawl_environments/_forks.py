"""Starts an episode part of the way through another."""

from collections import deque
from collections.abc import AsyncGenerator, Sequence

from pawl_agent._loop import Chat
from pawl_core._records import Json, Step, Version


class Fork:
    """Stands in for the engine for an earlier episode's first steps, whose tools then run again in the new world."""

    def __init__(self, engine: Chat, steps: Sequence[Step]) -> None:
        self._engine = engine
        self._steps = deque(steps)

    def chat(self, version: Version | None, body: Json, warm: str | None) -> AsyncGenerator[tuple[str, Json]]:
        if self._steps and self._steps[0].messages == body["messages"]:
            return _again(self._steps.popleft())
        # If this world has answered otherwise, the rest was sampled for another prompt.
        self._steps.clear()
        return self._engine(version, body, warm)


async def _again(step: Step) -> AsyncGenerator[tuple[str, Json]]:
    choice = {
        "message": {"content": step.content, "reasoning": step.reasoning, "tool_calls": step.tool_calls},
        "token_ids": step.token_ids,
        "logprobs": {"content": [{"logprob": logprob} for logprob in step.logprobs]},
        "finish_reason": step.finish_reason,
    }
    yield step.replica or "", {"prompt_token_ids": step.prompt_token_ids, "usage": step.usage, "choices": [choice]}
