import json

import openai
from pydantic import BaseModel

from tests.clients.drivers import QUESTIONS, locate, thumbs_up

LOCATE = {
    "name": "locate",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    "strict": True,
}


class Answer(BaseModel):
    text: str


def chat(how):
    with openai.OpenAI() as client:
        messages, answers = [], []
        for question in QUESTIONS:
            messages.append({"role": "user", "content": question})
            while True:
                reply = _complete(client.chat.completions, how, messages)
                messages.append(message := reply.choices[0].message)
                if not message.tool_calls:
                    break
                for call in message.tool_calls:
                    result = locate(**json.loads(call.function.arguments))
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            answers.append(message.parsed.text if how == "parse" else message.content)
        thumbs_up(client, reply.id)
        return answers


def responses(how):
    with openai.OpenAI() as client:
        items, answers, link = [], [], {}
        for question in QUESTIONS:
            items.append({"role": "user", "content": question})
            while True:
                reply = _respond(client.responses, how, input=items, **link)
                if how == "previous":
                    items, link = [], {"previous_response_id": reply.id}
                else:
                    items += reply.output
                if not (calls := [item for item in reply.output if item.type == "function_call"]):
                    break
                for call in calls:
                    result = locate(**json.loads(call.arguments))
                    items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
            answers.append(reply.output_parsed.text if how == "parse" else reply.output_text)
        thumbs_up(client, reply.id)
        return answers


def _complete(api, how, messages):
    request = {"model": "support", "messages": messages, "tools": [{"type": "function", "function": LOCATE}]}
    if how == "stream":
        with api.stream(**request) as stream:
            return stream.get_final_completion()
    return api.parse(**request, response_format=Answer) if how == "parse" else api.create(**request)


def _respond(api, how, **fields):
    request = {"model": "support", "tools": [{"type": "function", **LOCATE}], **fields}
    if how == "stream":
        with api.stream(**request) as stream:
            return stream.get_final_response()
    return api.parse(**request, text_format=Answer) if how == "parse" else api.create(**request)
