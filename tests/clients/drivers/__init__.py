"""One task, written for each client as its users would write it.

A driver asks `QUESTIONS` in one conversation, runs `locate` when told to, rates the last reply up and returns the two
answers. The gateway's URL and key are in OPENAI_BASE_URL and OPENAI_API_KEY.
"""

QUESTIONS = ["Where are orders 7 and 8?", "Thanks."]


def locate(city: str) -> str:
    """Says where a city is."""
    return f"{city} is in the north"


def thumbs_up(client, reply_id):
    return client.post("/feedback", cast_to=object, body={"id": reply_id, "rating": "up"})
