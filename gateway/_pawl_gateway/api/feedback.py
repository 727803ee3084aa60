"""`/v1/feedback`: records feedback, singly or in batches, deletes it, and issues feedback tokens."""

import asyncio
import html
import math
import time
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from _pawl_control import at_most_days
from _pawl_control.lessons import note_feedback
from _pawl_core import ApiError, Feedback, Interaction, Json, conversation_steps, describe_invalid
from _pawl_core.chat import as_assistant_message, correction_of, has_too_many_calls, why_correction_unusable
from _pawl_core.formats import ModelFormat
from _pawl_core.http import json_response, read_body
from _pawl_gateway.auth.keyring import FeedbackToken
from _pawl_gateway.auth.middleware import headers_of, key_of
from _pawl_gateway.inference.approvals import call_id_in
from _pawl_gateway.inference.request import MAX_HEADER_CHARACTERS, header_value
from _pawl_gateway.inference.service import InferenceService
from _pawl_store import Key, Tenant

MAX_BATCH = 1000

_CONTENT_FIELDS = {"rating", "score", "comment", "correction"}
_UNSTORED = (
    "Its request had store: false, so only its usage was kept, and it cannot be learned from. "
    "A rating or score still counts for its version; a comment or correction is not kept."
)


def _text_or_reply(correction: Any) -> Any:
    if isinstance(correction, str | None):
        return correction
    if not isinstance(correction, dict) or correction.get("role", "assistant") != "assistant":
        raise ValueError("should be text or an assistant message")
    try:
        as_assistant_message(correction)
    except ValidationError as error:
        raise ValueError(describe_invalid(error.errors())[1]) from None
    return correction


class FeedbackRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    id: str | None = None
    conversation: str | None = None
    step: int | None = Field(None, ge=0)
    call: str | None = Field(None, min_length=1, max_length=512)
    rating: Literal["up", "down"] | None = None
    score: float | None = Field(None, ge=0, le=1)
    comment: str | None = None
    correction: Annotated[str | Json | None, BeforeValidator(_text_or_reply)] = None
    outcome: bool | None = None
    user: str | None = None
    # Unix seconds, for feedback that is copied from another system.
    given_at: float | None = Field(None, ge=0, allow_inf_nan=False)
    copied_from: str | None = Field(None, min_length=1, max_length=MAX_HEADER_CHARACTERS)
    # The reply's text as its rater saw it, where they could have edited it.
    shown: str | None = None

    @model_validator(mode="after")
    def _has_target_and_content(self) -> Self:
        if (self.id is None) == (self.conversation is None):
            raise ValueError("feedback needs the id of a reply, or else a conversation")
        if sum(each is not None for each in (self.conversation, self.step, self.call)) > 1:
            raise ValueError("give only one of conversation, step and call")
        if not self.model_dump(include=_CONTENT_FIELDS, exclude_none=True):
            raise ValueError("feedback needs a rating, a score, a comment or a correction")
        return self


class _TokenRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    id: str
    user: str | None = Field(None, max_length=MAX_HEADER_CHARACTERS)
    expires_in: Annotated[float, at_most_days(30)] = 86_400


class _Batch(BaseModel):
    model_config = ConfigDict(extra="forbid")

    data: list[Any] = Field(max_length=MAX_BATCH)


def feedback_routes(service: InferenceService) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.post("/feedback")
    async def post(request: Request) -> Response:
        body = await read_body(request, FeedbackRequest)
        return json_response(await asyncio.to_thread(record_feedback, service, request, body))

    @router.delete("/feedback/{reply:path}")
    async def delete(request: Request, reply: str, user: str | None = None, copied_from: str | None = None) -> Response:
        return json_response(await asyncio.to_thread(_delete, service, request, reply, user, copied_from))

    @router.get("/feedback/copies")
    async def list_copies(request: Request, copied_from: str) -> Response:
        copies = await asyncio.to_thread(service.store.feedback.copies, key_of(request).name, copied_from)
        return json_response({"object": "list", "data": copies})

    @router.post("/feedback/tokens")
    async def issue_token(request: Request) -> Response:
        body = await read_body(request, _TokenRequest)
        return json_response(await asyncio.to_thread(_issue_token, service, request, body))

    @router.post("/feedback/batch")
    async def post_many(request: Request) -> Response:
        def record(fields: Any) -> Json:
            try:
                return record_feedback(service, request, FeedbackRequest.model_validate(fields))
            except ValidationError as error:
                param, message = describe_invalid(error.errors())
                return ApiError(400, message, param=param or None).body()
            except ApiError as error:
                if error.status >= 500:
                    raise
                return error.body()

        results = await asyncio.to_thread(list, map(record, (await read_body(request, _Batch)).data))
        return json_response({"object": "list", "data": results, "failed": sum("error" in each for each in results)})

    return router


def record_feedback(service: InferenceService, request: Request, body: FeedbackRequest) -> Json:
    key, user = key_of(request), _rater(service, request, body.user)
    if token := request.state.token:
        if body.id != token.interaction or body.outcome or user not in (None, token.user):
            message = "A feedback token rates only the reply that it was made for, as its user, and not as an outcome."
            raise ApiError(403, message, code="insufficient_permissions")
        user = token.user
    if body.conversation is None:
        earlier, interaction = list[str](), _find_reply(service, key, body.id or "", user)
    else:
        *earlier, interaction = _find_conversation(service, key, body.conversation, user)
    if user and body.given_at is not None:
        _refuse_if_forgotten(service, key, user, interaction, body.given_at)
    if body.shown is not None:
        _refuse_if_edited(service, interaction, body.shown)
    is_unstored = service.ids.is_unstored(interaction)
    fields = body.model_dump(include={"rating", "score"} if is_unstored else _CONTENT_FIELDS, exclude_none=True)
    note = _UNSTORED if is_unstored else None
    if fields:
        fields |= {"target": "conversation"} if body.id is None else _find_target(service, interaction, body)
        fields |= {"source": "implicit", "signal": "outcome"} if body.outcome else {}
        fields |= {"copied_from": body.copied_from}
        posted = Feedback(interaction, key.name, user, min(body.given_at or math.inf, time.time()), **fields)
        feedback, serial = service.store.feedback.amend(posted, earlier)
        if serial:
            service.telemetry.counters.count_feedback(posted)
            note_feedback(service.config, service.store, feedback, serial)
        logged = service.store.interactions.get(interaction) if posted.correction else None
        if logged and feedback.correction:
            note = _note_on_correction(logged, feedback, service.store.model_formats.current())
    return {"object": "feedback", **body.model_dump(exclude_none=True), **({"note": note} if note else {})}


def _note_on_correction(logged: Interaction, feedback: Feedback, model_format: ModelFormat | None) -> str | None:
    if fault := why_correction_unusable(logged, feedback, model_format):
        return f"This feedback is stored, but {fault}. Post another correction, or an empty one to take it back."
    if has_too_many_calls(correction_of(logged, feedback).tool_calls, model_format):
        return "This model makes one tool call at a time, so it learns only the correction's first call."
    return None


def _refuse_if_forgotten(service: InferenceService, key: Key, user: str, interaction_id: str, given_at: float) -> None:
    imports = service.store.imports
    if imports.is_forgotten(user, Tenant(imports.agent_of(interaction_id), key.name), given_at):
        raise ApiError(400, "Its rater has been erased since it was given.", code="erased", param="given_at")


def _refuse_if_edited(service: InferenceService, interaction_id: str, shown: str) -> None:
    """Compares only the end of `shown`, since a front end may put thoughts or tool calls before the answer."""
    logged = service.store.interactions.get(interaction_id)
    if logged and logged.stored and (steps := conversation_steps(logged.steps)):
        answer = steps[-1].content.rpartition("</think>")[2]
        generated, seen = (html.unescape(text).split() for text in (answer, shown))
        if generated and seen[-len(generated) :] != generated:
            raise ApiError(400, "The reply was edited before it was rated.", code="edited", param="shown")


def _delete(service: InferenceService, request: Request, reply: str, user: str | None, copied_from: str | None) -> Json:
    key, user = key_of(request), _rater(service, request, user)
    serials = service.store.feedback.withdraw(_find_reply(service, key, reply, user), key.name, user, copied_from)
    service.store.lessons.erase_those_from(serials)
    return {"object": "feedback", "id": reply, "deleted": bool(serials)}


def _issue_token(service: InferenceService, request: Request, body: _TokenRequest) -> Json:
    key, expires = key_of(request), int(time.time() + body.expires_in)
    user = _rater(service, request, body.user)
    token = FeedbackToken(_find_reply(service, key, body.id, user), key.name, user, expires, key.rotated)
    signed = token.encode(service.ids)
    return {"object": "feedback.token", "id": token.interaction, "token": signed, "expires_at": expires}


def _rater(service: InferenceService, request: Request, in_body: str | None) -> str | None:
    return header_value(headers_of(request), service.config.headers.user) or in_body or None


def _find_reply(service: InferenceService, key: Key, named: str, rater: str | None) -> str:
    """Returns the interaction's id, given that or an external id. Another key's reply is a 404, like an unknown one."""
    store, found = service.store, None
    if not service.ids.is_ours(named):
        # The latest is meant, since a front end that runs tools sends several requests for one message.
        found = next(
            iter(_ids_of_one_owner(store.interactions.with_external_id(named, key.sees_only), rater, "id")), None
        )
    elif key.sees_only is None:
        found = named
    elif owner := store.interactions.key_of(named):
        found = named if owner == key.name else None
    elif service.ids.was_made_for(named, key.name):
        found = named
    if found is None or store.erasure.is_erased(found):
        advice = "Send the `id` of a completion or a response, or the external id of a finished one."
        raise ApiError(404, f"No reply has this id. {advice}", code="not_found", param="id")
    return found


def _find_conversation(service: InferenceService, key: Key, named: str, rater: str | None) -> list[str]:
    """Returns the ids of a conversation's interactions, the earliest first."""
    if not (parts := service.store.interactions.conversation(named, key.sees_only)):
        advice = "Send the name that its requests gave it, or the `id` of a finished reply in it."
        raise ApiError(404, f"No conversation has this name. {advice}", code="not_found", param="conversation")
    return (
        [each["id"] for each in parts]
        if service.ids.is_ours(named)
        else _ids_of_one_owner(parts, rater, "conversation")
    )


def _ids_of_one_owner(named: list[Json], rater: str | None, param: str) -> list[str]:
    """Keeps the rater's own interactions, if any, since clients choose these names and several may use the same."""
    named = [each for each in named if each["user"] == rater] or named
    if len({(each["key"], each["agent"], each["user"]) for each in named}) > 1:
        message = "Several agents, keys or users have used this name. Send Pawl's `id` of the reply that is meant."
        raise ApiError(409, message, param=param)
    return [each["id"] for each in named]


def _find_target(service: InferenceService, interaction_id: str, body: FeedbackRequest) -> Json:
    """Returns the step or call that the feedback is about. It is not checked while the reply is still streaming."""
    if body.step is None and body.call is None:
        return {}
    target, part = ("step", str(body.step)) if body.call is None else ("call", call_id_in(body.call))
    logged = service.store.interactions.get(interaction_id)
    if logged and logged.stored and not logged.steps_targeted(target, part):
        raise ApiError(404, f"This reply has no {target} {part}.", code="not_found", param=target)
    return {"target": target, "part": part}
