"""`POST /v1/feedback`."""

import asyncio
import time
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from pawl_core._chat import Message
from pawl_core._errors import ApiError, describe_invalid
from pawl_core._http import json_response, read_body
from pawl_core._records import Feedback, Json
from pawl_gateway._asking import named_in, visible_to
from pawl_gateway._service import Service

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
        Message.model_validate(correction | {"role": "assistant"})
    except ValidationError as error:
        raise ValueError(describe_invalid(error.errors())[1]) from None
    return correction


class FeedbackRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    id: str
    rating: Literal["up", "down"] | None = None
    score: float | None = Field(None, ge=0, le=1)
    comment: str | None = None
    correction: Annotated[str | Json | None, BeforeValidator(_text_or_reply)] = None
    user: str | None = None

    @model_validator(mode="after")
    def _has_an_opinion(self) -> Self:
        if not self.model_dump(exclude={"id", "user"}, exclude_none=True):
            raise ValueError("feedback needs a rating, a score, a comment or a correction")
        return self


async def record_feedback(service: Service, request: Request, body: FeedbackRequest) -> Json:
    key, user = request.state.key, named_in(request, service.config.headers.user) or body.user or None

    def record() -> Json:
        ids, store = service.ids, service.store
        target = body.id if ids.is_ours(body.id) else store.interactions.id_for(body.id, visible_to(key))
        if target is None or store.erasure.is_erased(target):
            advice = "Send the `id` of a completion or a response, or the external id of a finished one."
            raise ApiError(404, f"No reply has this id. {advice}", code="not_found", param="id")
        is_unstored = ids.is_unstored(target)
        opinion = body.model_dump(exclude={"id", "user"} | ({"comment", "correction"} if is_unstored else set()))
        if any(each is not None for each in opinion.values()):
            store.feedback.put(Feedback(target, key, user, time.time(), **opinion))
        note = {"note": _UNSTORED} if is_unstored else {}
        return {"object": "feedback", **body.model_dump(exclude_none=True), **note}

    return await asyncio.to_thread(record)


def feedback_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.post("/feedback")
    async def post(request: Request) -> Response:
        return json_response(await record_feedback(service, request, await read_body(request, FeedbackRequest)))

    return router
