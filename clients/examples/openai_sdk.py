"""Asks and rates with OpenAI's SDK. Needs `pip install openai`."""

import os

from openai import OpenAI

url = os.environ.get("PAWL_URL", "http://127.0.0.1:8400")
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("PAWL_API_KEY") or "none")

reply = client.chat.completions.create(
    model="support", messages=[{"role": "user", "content": "My card has not arrived."}]
)
print(reply.choices[0].message.content)

# The id of `client.responses.create(...)` is rated in the same way.
client.post("/feedback", cast_to=object, body={"id": reply.id, "rating": "up"})
print("Rated", reply.id)
