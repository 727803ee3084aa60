"""The response object, from the log or from an interaction under way."""

from collections.abc import Mapping

from _pawl_core import Interaction, Json

INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}

_STATUSES = {"completed": "completed", "aborted": "cancelled", "failed": "failed"}


def with_tools(items: list[Json], listed: Mapping[str, list[Json]]) -> list[Json]:
    return [i | {"tools": listed.get(i["server_label"], [])} if i["type"] == "mcp_list_tools" else i for i in items]


def as_response(interaction: Interaction, settings: Json, output: list[Json] | None) -> Json:
    """Returns the response object. If `output` is None, its status is `in_progress`."""
    response = {"id": interaction.id, "object": "response", "created_at": int(interaction.created)}
    response |= {name: value for name, value in settings.items() if name != "listed"}
    response |= {"metadata": interaction.metadata, "store": interaction.stored, "background": False}
    response |= {"status": "in_progress", "output": [], "error": None, "incomplete_details": None}
    response |= {"user": interaction.user} if interaction.user else {}
    if output is None:
        return response
    status = _STATUSES[interaction.status]
    if status == "failed":
        response["error"] = {"code": "server_error", "message": interaction.error}
    elif reason := INCOMPLETE.get(interaction.finish_reason or ""):
        status, response["incomplete_details"] = "incomplete", {"reason": reason}
    elif status == "completed":
        response["completed_at"] = int(interaction.created + interaction.seconds)
    return response | {"status": status, "output": with_tools(output, settings["listed"]), "usage": _usage(interaction)}


def _usage(interaction: Interaction) -> Json:
    def total(count: str, within: str | None = None) -> int:
        usages: list[Json] = [(step.usage.get(within) or {}) if within else step.usage for step in interaction.steps]
        return sum(usage.get(count) or 0 for usage in usages)

    cached = total("cached_tokens", within="prompt_tokens_details")
    return {
        "input_tokens": total("prompt_tokens"),
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": total("completion_tokens"),
        "output_tokens_details": {"reasoning_tokens": total("reasoning_tokens", within="completion_tokens_details")},
        "total_tokens": total("prompt_tokens") + total("completion_tokens"),
    }
