import asyncio

from agents import Agent, HostedMCPTool, OpenAIProvider, RunConfig, Runner, function_tool
from openai import AsyncOpenAI

from tests.clients.drivers import QUESTIONS, locate, thumbs_up


def responses(how, on_approval_request=None):
    tools = [function_tool(locate)]
    if on_approval_request:
        server = {"type": "mcp", "server_label": "toolbox", "require_approval": "always"}
        tools.append(HostedMCPTool(server, on_approval_request))
    return asyncio.run(_converse(Agent(name="Support", model="support", tools=tools), how))


async def _converse(agent, how):
    async with AsyncOpenAI() as client:
        config = RunConfig(model_provider=OpenAIProvider(openai_client=client), tracing_disabled=True)
        items, answers = [], []
        for question in QUESTIONS:
            items.append({"role": "user", "content": question})
            if how == "stream":
                result = Runner.run_streamed(agent, items, run_config=config)
                async for _ in result.stream_events():
                    pass
            else:
                result = await Runner.run(agent, items, run_config=config)
            items = result.to_input_list()
            answers.append(result.final_output)
        await thumbs_up(client, result.last_response_id)
        return answers
