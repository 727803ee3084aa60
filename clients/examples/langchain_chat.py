"""Asks and rates with LangChain. Needs `pip install langchain-openai`."""

import os

from langchain_openai import ChatOpenAI
from langsmith import tracing_context

url = os.environ.get("PAWL_URL", "http://127.0.0.1:8400")
model = ChatOpenAI(model="support", base_url=f"{url}/v1", api_key=os.environ.get("PAWL_API_KEY") or "none")

# Where LANGSMITH_TRACING is set, LangChain would upload the conversation.
with tracing_context(enabled=False):
    reply = model.invoke("My card has not arrived.")
print(reply.text)

# Not `reply.id`, which may be LangChain's own.
reply_id = reply.response_metadata["id"]
model.root_client.post("/feedback", cast_to=object, body={"id": reply_id, "rating": "up"})
print("Rated", reply_id)
