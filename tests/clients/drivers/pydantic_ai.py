import asyncio

from pydantic_ai import Agent

from tests.clients.drivers import QUESTIONS, locate, thumbs_up


def chat(how):
    return asyncio.run(_converse("openai-chat:support", how))


def responses(how):
    return asyncio.run(_converse("openai:support", how))


async def _converse(model, how):
    async def watch(_, events):
        async for _ in events:
            pass

    agent, messages, answers = Agent(model, tools=[locate]), [], []
    agent.instrument = False
    async with agent:
        for question in QUESTIONS:
            handler = watch if how == "stream" else None
            result = await agent.run(question, message_history=messages, event_stream_handler=handler)
            messages = result.all_messages()
            answers.append(result.output)
        await thumbs_up(agent.model.client, result.response.provider_response_id)
    return answers
