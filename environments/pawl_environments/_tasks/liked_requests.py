"""Makes a task of a request whose reply was liked."""

from collections.abc import Sequence

import orjson
from pydantic import ValidationError

from _pawl_core import Interaction, Json, loads_shallow, transcript
from pawl_environments._tasks.cases import Case


def case_from(interaction: Interaction) -> Case | None:
    """Returns a case for the turn since the user's last message, or None if there is nothing to score against."""
    if interaction.status != "completed" or interaction.finish_reason == "length":
        return None
    last = interaction.steps[-1]
    messages = [*last.own_messages, *transcript(last.content, last.tool_calls, last.tool_results)]
    asked = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if not asked or not all(isinstance(message["content"], str) for message in messages):
        return None
    try:
        calls = _calls(messages[asked[-1] :])
        acted = any(not call["optional"] for call in calls)
        request = {"prompt": messages[asked[-1]]["content"], "history": messages[: asked[-1]], "tools": last.tools}
        # Where the agent acted, its calls are the outcome, and it may report them in any words.
        checks = {"calls": calls, "reply": None if acted else last.content}
        return Case.model_validate({**request, **checks, "split": "train"})
    except (orjson.JSONDecodeError, ValidationError):
        return None


def _calls(turn: Sequence[Json]) -> list[Json]:
    calls: list[Json] = []
    by_id: dict[str, Json] = {}
    for message in turn:
        for call in message.get("tool_calls", []):
            arguments = loads_shallow(call["function"]["arguments"] or "{}")
            calls.append({"name": call["function"]["name"], "arguments": arguments, "optional": False})
            by_id[call["id"]] = calls[-1]
        if answered := by_id.get(message.get("tool_call_id", "")):
            # A call that failed is no part of what was liked.
            answered |= {"result": message["content"], "optional": message["content"].startswith("Error:")}
    return calls
