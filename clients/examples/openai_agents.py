"""Asks and rates with OpenAI's Agents SDK. Needs `pip install openai-agents`."""

import asyncio
import os

from agents import Agent, Runner, set_default_openai_client, set_tracing_disabled
from openai import AsyncOpenAI


async def main() -> None:
    url = os.environ.get("PAWL_URL", "http://127.0.0.1:8400")
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key=os.environ.get("PAWL_API_KEY") or "none") as client:
        # By default the SDK uploads each conversation to OpenAI, with this client's key.
        set_tracing_disabled(True)
        set_default_openai_client(client, use_for_tracing=False)

        result = await Runner.run(Agent(name="Support", model="support"), "My card has not arrived.")
        print(result.final_output)

        await client.post("/feedback", cast_to=object, body={"id": result.last_response_id, "rating": "up"})
        print("Rated", result.last_response_id)


asyncio.run(main())
