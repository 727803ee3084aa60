"""Reads replies off the wire."""

import json


def user(text):
    return [{"role": "user", "content": text}]


def function(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


ROUTE = function("route_ticket", desk={"enum": ["cards", "payments", "fraud", "accounts"]})


def events(response):
    """A stream's JSON events. It must end properly."""
    *data, done = [line.removeprefix("data: ") for line in response.text.split("\n\n") if line]
    assert done == "[DONE]"
    return [json.loads(each) for each in data]
