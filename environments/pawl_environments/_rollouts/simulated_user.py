"""Writes the messages of an episode's user, with its script or with any OpenAI-compatible model."""

import asyncio
import os
from collections.abc import Sequence

from openai import APIStatusError, AsyncOpenAI, OpenAIError

from _pawl_core import Json, PawlError, first_line
from _pawl_core.config import SIMULATED_USER_KEY, SimulatedUserConfig
from pawl_environments._types import User

_DONE = "[DONE]"
_ROLE = (
    f"You are the user of an assistant. Write only your next message, briefly. When you need no more, write {_DONE}."
)
_OPENING = "How can I help?"
_SECONDS = 120


class SimulatedUser:
    def __init__(self, config: SimulatedUserConfig) -> None:
        self._model = config.model
        key = os.environ.get(SIMULATED_USER_KEY, "").strip() or "none"
        self._client = AsyncOpenAI(base_url=config.url, api_key=key, timeout=_SECONDS) if config.url else None

    async def aclose(self) -> None:
        if self._client:
            await self._client.close()

    async def next_message(self, user: User, messages: Sequence[Json]) -> str | None:
        if self._client is None:
            return await asyncio.to_thread(user.script, messages[-1]["content"])
        # A user sees no tool calls, and to the model that plays one, the roles are the other way round.
        seen = [each for each in messages if each["role"] in ("user", "assistant") and not each.get("tool_calls")]
        flipped = [{"role": "assistant" if m["role"] == "user" else "user", "content": m["content"]} for m in seen]
        system = {"role": "system", "content": f"{_ROLE}\n\n{user.instructions}"}
        prompt = [system, {"role": "user", "content": _OPENING}, *flipped]
        try:
            reply = await self._client.chat.completions.create(model=self._model, messages=prompt)  # type: ignore[arg-type]
        except OpenAIError as error:
            # The server's own message is left out, since it might quote the key.
            cause = f"it answered {error.status_code}" if isinstance(error, APIStatusError) else first_line(error)
            raise PawlError(f"simulated_user.url: {cause}") from None
        text = (reply.choices[0].message.content or "").strip()
        return None if not text or _DONE in text else text
