"""Answers a request's tool calls from another's, so that two versions can be tried on it and no tool acts twice."""

from collections.abc import Callable
from dataclasses import replace

from _pawl_agent import failed_result
from _pawl_core import ApiError, Json, ToolResult
from _pawl_gateway.inference.history import canonical_json
from _pawl_store import ConversationOwner, Store


def results_from(store: Store, interaction_id: str, owner: ConversationOwner) -> Callable[[Json], ToolResult]:
    source = store.interactions.get(interaction_id)
    expected = owner.agent, owner.key, owner.user, owner.caller
    if source is None or not source.stored or (source.agent, source.key, source.user, source.caller) != expected:
        raise ApiError(404, "x-pawl-results-from: this caller has no stored reply with that id.", code="not_found")
    by_id = {result.call_id: result for result in source.results}
    results = {_call_key(call): by_id.get(call["id"]) for step in source.steps for call in step.tool_calls}

    def answer(call: Json) -> ToolResult:
        if result := results.get(_call_key(call)):
            return replace(result, call_id=call["id"], seconds=0.0)
        # It counts as an outage, since it is no fault of the model's.
        return failed_result(call, "not run: the reply that this one is compared with made no such call", outage=True)

    return answer


def _call_key(call: Json) -> tuple[str, str]:
    return call["function"]["name"], canonical_json(call["function"]["arguments"])
