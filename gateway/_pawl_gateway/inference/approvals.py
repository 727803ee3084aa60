"""Calls that wait for the client's approval.

Such a call is handed back as a call to `mcp_approval_request`, and answered with a tool message. Its id is sealed, so
that a client can approve only what the model asked for, whether or not the interaction was stored.
"""

import hmac
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import orjson
from pydantic import BaseModel, StrictBool, ValidationError

from _pawl_agent import ServerTool, failed_result
from _pawl_core import (
    COMPLETION,
    DIGITS,
    RESPONSE,
    SIGNATURE_DIGITS,
    ApiError,
    Feedback,
    Interaction,
    InteractionIds,
    Json,
    ToolResult,
    tool_message,
)
from _pawl_core.chat import tool_call
from _pawl_gateway.inference.history import canonical
from _pawl_store import Store

FUNCTION = "mcp_approval_request"

_ID = re.compile(rf"mcpr_([0-9a-f]{{{SIGNATURE_DIGITS}}})_((?:{COMPLETION}|{RESPONSE}){DIGITS})_(.*)", re.DOTALL)


class _Wanted(BaseModel):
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
    wanted: _Wanted

    @classmethod
    def of(cls, call: Json) -> Self | None:
        if found := _ID.fullmatch(call["id"]):
            with suppress(ValidationError):
                wanted = _Wanted.model_validate_json(call["function"]["arguments"])
                return cls(found[0], found[1], found[2], found[3], wanted)
        return None

    def as_made(self, tools: dict[str, ServerTool]) -> Json:
        """Where the agent has lost the tool since, under a name that no other server's tool answers to."""
        server, name = self.wanted.server_label, self.wanted.name
        names = (shown for shown, tool in tools.items() if (tool.server, tool.name_on_server) == (server, name))
        return tool_call(self.call_id, next(names, f"{server}__{name}"), self.wanted.arguments)


@dataclass
class Settled:
    messages: list[Json] = field(default_factory=list)
    to_run: list[Json] = field(default_factory=list)
    # Of calls that another request has approved and run already.
    results: list[ToolResult] = field(default_factory=list)


def call_id_in(approval_id: str) -> str:
    return found[3] if (found := _ID.fullmatch(approval_id)) else approval_id


def is_involved(messages: list[Json]) -> bool:
    return any(_ID.match(each) for message in messages for each in _ids_in(message))


def _ids_in(message: Json) -> list[str]:
    return [message.get("tool_call_id", ""), *(call["id"] for call in message.get("tool_calls", ()))]


class Approvals:
    def __init__(self, ids: InteractionIds, store: Store) -> None:
        self._ids = ids
        self._store = store

    def request(self, interaction: Interaction, call: Json, tool: ServerTool) -> Json:
        wanted = _Wanted(server_label=tool.server, name=tool.name_on_server, arguments=call["function"]["arguments"])
        seal = self._seal(interaction, interaction.id, call["id"], wanted)
        return tool_call(f"mcpr_{seal}_{interaction.id}_{call['id']}", FUNCTION, wanted.model_dump_json())

    def settle(self, now: Interaction, sent: list[Json], restored: list[Json], tools: dict[str, ServerTool]) -> Settled:
        """Gives each such call back its own form, and a result. It blocks.

        `sent` are the client's messages, and `restored` the same with the server's steps.
        """
        requests = {r.id: r for message in sent for r in map(PendingApproval.of, message.get("tool_calls", ())) if r}
        answers = {m["tool_call_id"]: m["content"] for m in sent if _ID.match(m.get("tool_call_id", ""))}
        if stray := answers.keys() - requests.keys():
            raise ApiError(400, f"There is an answer to the approval request {min(stray)}, but not the request itself.")
        latest = next((message for message in reversed(sent) if message["role"] == "assistant"), {})
        open_now = [requests[each] for each in _ids_in(latest) if each in requests and each in answers]
        for request in open_now:
            seal = self._seal(now, request.interaction, request.call_id, request.wanted)
            if not hmac.compare_digest(seal, request.seal):
                raise ApiError(400, "This approval request has been changed, or is for another agent, key or user.")

        settled, verdicts = Settled(), {each: _verdict(answers.get(each)) for each in requests}
        results = {r.call_id: tool_message(r.call_id, _stand_in(verdicts[r.id])) for r in requests.values()}
        results |= {m["tool_call_id"]: m for m in restored if m.get("tool_call_id") in results}
        for message in restored:
            if message.get("tool_call_id") in results or message.get("tool_call_id") in requests:
                continue
            made = message.get("tool_calls", ())
            calls = [requests[call["id"]].as_made(tools) if call["id"] in requests else call for call in made]
            settled.messages.append(message | {"tool_calls": calls} if calls else message)
            settled.messages += [results[call["id"]] for call in calls if call["id"] in results]

        for request in open_now:
            if (verdict := verdicts[request.id]) and verdict.approve:
                self._claim(now, request, request.as_made(tools), settled)
            elif verdict:
                self._record_denial(now, request, verdict)
        return settled

    def _seal(self, asker: Interaction, interaction_id: str, call_id: str, wanted: _Wanted) -> str:
        call = (call_id, wanted.server_label, wanted.name, canonical(wanted.arguments))
        return self._ids.seal(asker.agent, asker.key, asker.user, interaction_id, *call)

    def _claim(self, now: Interaction, request: PendingApproval, call: Json, settled: Settled) -> None:
        """An approval runs its call once, however often it is sent."""
        if (first := self._store.conversations.claim(request.seal + request.interaction, now.id)) == now.id:
            settled.to_run.append(call)
            return
        earlier = self._store.interactions.get(first)
        known = (result for result in (earlier.approved if earlier else ()) if result.call_id == call["id"])
        settled.results.append(
            next(known, failed_result(call, "it was approved before and may have run; not run again"))
        )

    def _record_denial(self, now: Interaction, request: PendingApproval, verdict: _Answer) -> None:
        if not self._store.erasure.is_erased(request.interaction):
            reason = verdict.reason if now.stored and not self._ids.is_unstored(request.interaction) else None
            rater = (request.interaction, now.key, now.user, time.time())
            self._store.feedback.put(
                Feedback(*rater, "implicit", "call", request.call_id, "down", comment=reason, signal="denial")
            )


def _verdict(content: object) -> _Answer | None:
    """Anything else, such as a framework's "no such tool", neither runs the call nor counts against it."""
    with suppress(ValidationError, orjson.JSONDecodeError):
        return _Answer.model_validate(orjson.loads(content)) if isinstance(content, str) else None
    return None


def _stand_in(verdict: _Answer | None) -> str:
    if verdict is None:
        return "Error: not run: this call needs the user's approval, and none was given"
    if verdict.approve:
        return "(the call was approved and run; its result was not kept)"
    return f"Error: not run: the user denied this call{f' ({verdict.reason})' if verdict.reason else ''}"
