"""Calls that wait for the client's approval.

Such a call is handed back as a call to `mcp_approval_request`, and answered with a tool message. Its id is sealed, so
that a client can approve only what the model asked for, whether or not the interaction was stored.
"""

import hmac
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import orjson
from pydantic import BaseModel, StrictBool, ValidationError

from _pawl_agent import ServerTool, Turn, failed_result
from _pawl_core import (
    COMPLETION_PREFIX,
    ID_PATTERN,
    RESPONSE_PREFIX,
    SIGNATURE_DIGITS,
    ApiError,
    Feedback,
    Interaction,
    InteractionIds,
    Json,
    tool_message,
)
from _pawl_core.chat import tool_call
from _pawl_gateway.inference.history import canonical_json
from _pawl_store import Store

APPROVAL_FUNCTION = "mcp_approval_request"

_ID = re.compile(
    rf"mcpr_([0-9a-f]{{{SIGNATURE_DIGITS}}})_((?:{COMPLETION_PREFIX}|{RESPONSE_PREFIX}){ID_PATTERN})_(.*)", re.DOTALL
)


class _RequestedCall(BaseModel):
    server_label: str
    name: str
    arguments: str


class _Answer(BaseModel):
    approve: StrictBool
    reason: str | None = None


@dataclass(frozen=True)
class PendingApproval:
    id: str
    seal: str
    interaction: str
    call_id: str
    call: _RequestedCall

    @classmethod
    def of(cls, call: Json) -> Self | None:
        if found := _ID.fullmatch(call["id"]):
            with suppress(ValidationError):
                asked = _RequestedCall.model_validate_json(call["function"]["arguments"])
                return cls(found[0], found[1], found[2], found[3], asked)
        return None

    def original_call(self, tools: dict[str, ServerTool]) -> Json:
        """If the agent has lost the tool since, the call gets a name that no other server's tool has."""
        server, name = self.call.server_label, self.call.name
        names = (shown for shown, tool in tools.items() if (tool.server, tool.name_on_server) == (server, name))
        return tool_call(self.call_id, next(names, f"{server}__{name}"), self.call.arguments)


def call_id_in(approval_id: str) -> str:
    return found[3] if (found := _ID.fullmatch(approval_id)) else approval_id


def mentions_approval(messages: list[Json]) -> bool:
    return any(_ID.match(each) for message in messages for each in _ids_in(message))


def _ids_in(message: Json) -> list[str]:
    return [message.get("tool_call_id", ""), *(call["id"] for call in message.get("tool_calls", ()))]


class Approvals:
    def __init__(self, ids: InteractionIds, store: Store) -> None:
        self._ids = ids
        self._store = store

    def request(self, interaction: Interaction, call: Json, tool: ServerTool) -> Json:
        """Returns the call to `mcp_approval_request` that the client gets in place of `call`."""
        arguments = call["function"]["arguments"]
        asked = _RequestedCall(server_label=tool.server, name=tool.name_on_server, arguments=arguments)
        seal = self._seal(interaction, interaction.id, call["id"], asked)
        return tool_call(f"mcpr_{seal}_{interaction.id}_{call['id']}", APPROVAL_FUNCTION, asked.model_dump_json())

    def apply(self, current: Interaction, sent: list[Json], turn: Turn, tools: dict[str, ServerTool]) -> None:
        """Replaces each approval request in `turn.messages` by the original call and a result. It blocks.

        `sent` are the messages as the client sent them. Newly approved calls go into `turn.approved_calls`.
        """
        requests = {r.id: r for message in sent for r in map(PendingApproval.of, message.get("tool_calls", ())) if r}
        answers = {m["tool_call_id"]: m["content"] for m in sent if _ID.match(m.get("tool_call_id", ""))}
        if stray := answers.keys() - requests.keys():
            raise ApiError(400, f"There is an answer to the approval request {min(stray)}, but not the request itself.")
        latest = next((message for message in reversed(sent) if message["role"] == "assistant"), {})
        newly_answered = [requests[each] for each in _ids_in(latest) if each in requests and each in answers]
        for request in newly_answered:
            seal = self._seal(current, request.interaction, request.call_id, request.call)
            if not hmac.compare_digest(seal, request.seal):
                raise ApiError(400, "This approval request has been changed, or is for another agent, key or user.")

        decisions = {each: _parse_answer(answers.get(each)) for each in requests}
        restored, turn.messages = turn.messages, []
        results = {r.call_id: tool_message(r.call_id, _placeholder(decisions[r.id])) for r in requests.values()}
        results |= {m["tool_call_id"]: m for m in restored if m.get("tool_call_id") in results}
        for message in restored:
            if message.get("tool_call_id") in results or message.get("tool_call_id") in requests:
                continue
            made = message.get("tool_calls", ())
            calls = [requests[call["id"]].original_call(tools) if call["id"] in requests else call for call in made]
            turn.messages.append(message | {"tool_calls": calls} if calls else message)
            turn.messages += [results[call["id"]] for call in calls if call["id"] in results]

        for request in newly_answered:
            if (decision := decisions[request.id]) and decision.approve:
                self._claim(current, request, request.original_call(tools), turn)
            elif decision:
                self._record_denial(current, request, decision)

    def _seal(self, current: Interaction, interaction_id: str, call_id: str, call: _RequestedCall) -> str:
        fields = (call_id, call.server_label, call.name, canonical_json(call.arguments))
        return self._ids.sign(current.agent, current.key, current.user, interaction_id, *fields)

    def _claim(self, current: Interaction, request: PendingApproval, call: Json, turn: Turn) -> None:
        """Runs an approved call only once. If the approval is sent again, the first result is reused."""
        if (first := self._store.conversations.claim(request.seal + request.interaction, current.id)) == current.id:
            turn.approved_calls.append(call)
            return
        earlier = self._store.interactions.get(first)
        known = (result for result in (earlier.approved if earlier else ()) if result.call_id == call["id"])
        unknown = failed_result(call, "it was approved before and may have run; not run again")
        turn.approved_results.append(next(known, unknown))

    def _record_denial(self, current: Interaction, request: PendingApproval, decision: _Answer) -> None:
        if not self._store.erasure.is_erased(request.interaction):
            reason = decision.reason if current.stored and not self._ids.is_unstored(request.interaction) else None
            rater = (request.interaction, current.key, current.user, time.time())
            self._store.feedback.put(
                Feedback(*rater, "implicit", "call", request.call_id, "down", comment=reason, signal="denial")
            )


def _parse_answer(content: object) -> _Answer | None:
    """Returns None for other text, such as a framework's "no such tool", which neither approves nor denies."""
    with suppress(ValidationError, orjson.JSONDecodeError):
        return _Answer.model_validate(orjson.loads(content)) if isinstance(content, str) else None
    return None


def _placeholder(decision: _Answer | None) -> str:
    if decision is None:
        return "Error: not run: this call needs the user's approval, and none was given"
    if decision.approve:
        return "(the call was approved and run; its result was not kept)"
    return f"Error: not run: the user denied this call{f' ({decision.reason})' if decision.reason else ''}"
