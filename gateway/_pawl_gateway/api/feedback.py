"""`/v1/feedback`: records ratings and preferences, singly or in batches, takes them back, and issues tokens."""

import asyncio
import html
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError

from _pawl_control import UnusablePairError, load_pair
from _pawl_control.lessons import note_feedback
from _pawl_core import ApiError, Feedback, Interaction, Json, conversation_steps, describe_invalid
from _pawl_core.chat import correction_of, has_too_many_calls, why_correction_unusable
from _pawl_core.formats import ModelFormat
from _pawl_core.http import json_response, read_body
from _pawl_gateway.api.feedback_request import OPINION_FIELDS, FeedbackBatch, FeedbackRequest, TokenRequest
from _pawl_gateway.auth.keyring import FeedbackToken
from _pawl_gateway.auth.middleware import headers_of, key_of
from _pawl_gateway.inference.approvals import call_id_in
from _pawl_gateway.inference.request import Sender, header_value
from _pawl_gateway.inference.service import InferenceService
from _pawl_store import Key, Tenant, owner_of

_UNSTORED = (
    "Its request had store: false, so only its usage was kept, and it cannot be learned from. "
    "A rating or score still counts for its version; a comment or correction is not kept. "
    "If the client sends that unasked, as Codex does, set the agent's always_store."
)
_RATING_KEPT = "The earlier rating stays. To take it back, send a null rating with no score, comment or correction."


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
        body = await read_body(request, TokenRequest)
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

        results = await asyncio.to_thread(list, map(record, (await read_body(request, FeedbackBatch)).data))
        return json_response({"object": "list", "data": results, "failed": sum("error" in each for each in results)})

    return router


def record_feedback(service: InferenceService, request: Request, body: FeedbackRequest) -> Json:
    key = key_of(request)
    user = _rater(service, request, body.user, [body.id, *(body.preferred_to or ())], is_outcome=bool(body.outcome))
    if body.conversation is None:
        earlier, interaction = list[str](), _find_reply(service, request, body.id or "", user)
    else:
        *earlier, interaction = _find_conversation(service, request, body.conversation, user)
    receipt = {"object": "feedback", **body.model_dump(exclude_none=True)}
    given_at = min(body.given_at or math.inf, time.time())
    posted = Feedback(interaction, key.name, user, given_at, copied_from=body.copied_from)
    if body.takes_back:
        return receipt | {"deleted": _take_back(service, body, posted, earlier)}
    if user and body.given_at is not None:
        _refuse_if_forgotten(service, key, user, interaction, body.given_at)
    if body.shown is not None:
        _refuse_if_edited(service, interaction, body.shown)
    if body.preferred_to:
        others = {_find_reply(service, request, each, user, "preferred_to") for each in body.preferred_to}
        note = _record_preference(service, posted, sorted(others))
    else:
        note = _record_opinion(service, body, posted, earlier)
    return receipt | ({"note": note} if note else {})


def _record_opinion(
    service: InferenceService, body: FeedbackRequest, posted: Feedback, earlier: list[str]
) -> str | None:
    """Stores the body's rating, score, comment and correction. Returns any note for the client."""
    is_unstored = service.ids.is_unstored(posted.interaction)
    fields = body.model_dump(include={"rating", "score"} if is_unstored else OPINION_FIELDS, exclude_none=True)
    if is_unstored and body.correction and not fields:
        fields = {"rating": "down"}  # As which a correction counts. It also lets `pawl status` count what was lost.
    if not fields:
        return _UNSTORED
    posted = replace(posted, **fields, **_find_target(service, posted.interaction, body))
    feedback, serial = service.store.feedback.amend(posted, earlier)
    if serial:
        service.telemetry.counters.count_feedback(posted)
        note_feedback(service.config, service.store, feedback, serial)
    logged = service.store.interactions.get(posted.interaction, images=False) if posted.correction else None
    if logged and feedback.correction:
        return _note_on_correction(logged, feedback, service.store.model_formats.current())
    return _UNSTORED if is_unstored else _RATING_KEPT if body.has_null_rating and feedback.rating else None


def _record_preference(service: InferenceService, chosen: Feedback, others: list[str]) -> str | None:
    """Returns a note if a pair cannot be learned from. One with a reply that is still streaming is not checked."""
    store = service.store
    if chosen.interaction in others:
        raise ApiError(400, "A reply cannot be preferred to itself.", param="preferred_to")
    if store.feedback.prefer(chosen, others):
        service.telemetry.counters.count_feedback(chosen)
    try:
        for other in others:
            if store.interactions.key_of(chosen.interaction) and store.interactions.key_of(other):
                load_pair(store, chosen.interaction, other)
    except UnusablePairError as fault:
        return f"This preference is stored, but cannot be learned from: {fault}."
    return None


def _note_on_correction(logged: Interaction, feedback: Feedback, model_format: ModelFormat | None) -> str | None:
    if fault := why_correction_unusable(logged, feedback, model_format):
        return f"This feedback is stored, but {fault}. Post another correction, or an empty one to take it back."
    correction = correction_of(logged, feedback)
    # A whole message with no calls is plainly meant so, but bare text may have been meant as an argument's value.
    if isinstance(feedback.correction, str) and logged.steps[correction.step].tool_calls and not correction.tool_calls:
        return (
            'This teaches the agent to reply with that text and call no tool. To correct the call, give "tool_calls".'
        )
    if has_too_many_calls(correction.tool_calls, model_format):
        return "This model makes one tool call at a time, so it learns only the correction's first call."
    return None


def _refuse_if_forgotten(service: InferenceService, key: Key, user: str, interaction_id: str, given_at: float) -> None:
    imports = service.store.imports
    if imports.is_forgotten(user, Tenant(imports.agent_of(interaction_id), key.name), given_at):
        raise ApiError(400, "Its rater has been erased since it was given.", code="erased", param="given_at")


def _refuse_if_edited(service: InferenceService, interaction_id: str, shown: str) -> None:
    """Compares only the end of `shown`, since a front end may put thoughts or tool calls before the answer."""
    logged = service.store.interactions.get(interaction_id, images=False)
    if logged and logged.stored and (steps := conversation_steps(logged.steps)):
        answer = steps[-1].content.rpartition("</think>")[2]
        generated, seen = (html.unescape(text).split() for text in (answer, shown))
        if generated and seen[-len(generated) :] != generated:
            raise ApiError(400, "The reply was edited before it was rated.", code="edited", param="shown")


def _take_back(service: InferenceService, body: FeedbackRequest, posted: Feedback, earlier: list[str]) -> bool:
    """Withdraws the rater's opinion of the one target that the body names, or else their choice of this reply."""
    meant = replace(posted, **_find_target(service, posted.interaction, body))

    def is_meant(each: Feedback) -> bool:
        if body.copied_from not in (None, each.copied_from) or each.created > (body.given_at or math.inf):
            return False
        if body.preferred_to is not None:
            return each.target == "pair"
        return (each.target, each.part, each.source) == (meant.target, meant.part, meant.source)

    return _withdraw(service, [*earlier, posted.interaction], posted.key, posted.user, is_meant)


def _delete(service: InferenceService, request: Request, reply: str, user: str | None, copied_from: str | None) -> Json:
    key, user = key_of(request), _rater(service, request, user, [reply])

    def is_meant(each: Feedback) -> bool:
        # A token cannot post an outcome, so it cannot take one back.
        return copied_from in (None, each.copied_from) and not (request.state.token and each.signal == "outcome")

    deleted = _withdraw(service, [_find_reply(service, request, reply, user)], key.name, user, is_meant)
    return {"object": "feedback", "id": reply, "deleted": deleted}


def _withdraw(
    service: InferenceService, interactions: list[str], key: str, user: str | None, only: Callable[[Feedback], bool]
) -> bool:
    serials = [serial for each in interactions for serial in service.store.feedback.withdraw(each, key, user, only)]
    service.store.lessons.erase_those_from(serials)
    return bool(serials)


def _issue_token(service: InferenceService, request: Request, body: TokenRequest) -> Json:
    key, expires = key_of(request), int(time.time() + body.expires_in)
    user = _rater(service, request, body.user, [body.id])
    others = [_find_reply(service, request, each, user, "alternatives") for each in body.alternatives]
    token = FeedbackToken(_find_reply(service, request, body.id, user), key.name, user, expires, key.rotated, others)
    covered = {"id": token.interaction} | ({"alternatives": others} if others else {})
    return {"object": "feedback.token", **covered, "token": token.encode(service.ids), "expires_at": expires}


def _rater(
    service: InferenceService,
    request: Request,
    named: str | None,
    replies: Iterable[str | None],
    *,
    is_outcome: bool = False,
) -> str | None:
    """Returns the user who rates. With a feedback token that is the token's, which must cover the `replies`."""
    user = header_value(headers_of(request), service.config.headers.user) or named or None
    token: FeedbackToken | None = request.state.token
    if token is None:
        return user
    if is_outcome or user not in (None, token.user) or set(replies) - {token.interaction, *token.alternatives}:
        message = "A feedback token rates only the replies that it was made for, as its user, and not as an outcome."
        raise ApiError(403, message, code="insufficient_permissions")
    return token.user


def _find_reply(service: InferenceService, request: Request, named: str, rater: str | None, param: str = "id") -> str:
    """Returns the interaction's id, given that or an external id. Another key's reply is a 404, like an unknown one."""
    store, key, found = service.store, key_of(request), None
    if not service.ids.is_ours(named):
        # The latest is meant, since a front end that runs tools sends several requests for one message.
        alike = store.interactions.with_external_id(named, key.sees_only)
        found = next(iter(_ids_of_one_owner(service, request, alike, rater, param)), None)
    elif key.sees_only is None:
        found = named
    elif owner := store.interactions.key_of(named):
        found = named if owner == key.name else None
    elif service.ids.was_made_for(named, key.name):
        found = named
    if found is None or store.erasure.is_erased(found):
        advice = "Send the `id` of a completion or a response, or the external id of a finished one."
        raise ApiError(404, f"No reply has this id. {advice}", code="not_found", param=param)
    return found


def _find_conversation(service: InferenceService, request: Request, named: str, rater: str | None) -> list[str]:
    """Returns the ids of a conversation's interactions, the earliest first."""
    if not (parts := service.store.interactions.conversation(named, key_of(request).sees_only)):
        advice = "Send the name that its requests gave it, or the `id` of a finished reply in it."
        raise ApiError(404, f"No conversation has this name. {advice}", code="not_found", param="conversation")
    if service.ids.is_ours(named):
        return [each["id"] for each in parts]
    return _ids_of_one_owner(service, request, parts, rater, "conversation")


def _ids_of_one_owner(
    service: InferenceService, request: Request, named: list[Json], rater: str | None, param: str
) -> list[str]:
    """Keeps the rater's own interactions, if any, since clients choose these names and several may use the same."""
    named = [each for each in named if each["user"] == rater] or named
    if caller := service.store.subjects.caller(Sender.of(request, service.config, rater).forwarded):
        named = [each for each in named if each["user"] or each["caller"] == caller] or named
    if len(set(map(owner_of, named))) > 1:
        message = "Several agents, keys or users have used this name. Send Pawl's `id` of the reply that is meant."
        raise ApiError(409, message, param=param)
    return [each["id"] for each in named]


def _find_target(service: InferenceService, interaction_id: str, body: FeedbackRequest) -> Json:
    """Returns the fields that say what the feedback is about. A step or call is not checked while it streams."""
    kind = {"source": "implicit", "signal": "outcome"} if body.outcome else {}
    if body.step is None and body.call is None:
        return kind | ({"target": "conversation"} if body.id is None else {})
    target, part = ("step", str(body.step)) if body.call is None else ("call", call_id_in(body.call))
    logged = service.store.interactions.get(interaction_id, images=False)
    if logged and logged.stored and not logged.steps_targeted(target, part):
        raise ApiError(404, f"This reply has no {target} {part}.", code="not_found", param=target)
    return kind | {"target": target, "part": part}
