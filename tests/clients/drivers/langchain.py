from functools import reduce
from operator import add

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langsmith import tracing_context

from tests.clients.drivers import QUESTIONS, locate, thumbs_up


def chat(how):
    return _converse(ChatOpenAI(model="support"), how)


def responses(how):
    return _converse(ChatOpenAI(model="support", use_responses_api=True), how)


def _converse(model, how):
    locator = tool(locate)
    bound, messages, answers = model.bind_tools([locator]), [], []
    with tracing_context(enabled=False):
        for question in QUESTIONS:
            messages.append(HumanMessage(question))
            while True:
                reply, reply_id = _ask(bound, messages, how)
                messages.append(reply)
                if not reply.tool_calls:
                    break
                messages += [locator.invoke(call) for call in reply.tool_calls]
            answers.append(reply.text)
    thumbs_up(model.root_client, reply_id)
    return answers


def _ask(model, messages, how):
    if how == "stream" and not model.use_responses_api:
        reply = reduce(add, model.stream(messages))
        return reply, reply.id
    reply = reduce(add, model.stream(messages)) if how == "stream" else model.invoke(messages)
    return reply, reply.response_metadata["id"]
