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
from pawl_gateway._service import Service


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


def feedback_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.post("/feedback")
    async def post(request: Request) -> Response:
        body = await read_body(request, FeedbackRequest)
        if not service.ids.is_ours(body.id) or await asyncio.to_thread(service.store.erasure.is_erased, body.id):
            raise ApiError(
                404, "No reply has this id. Send the `id` of a chat completion.", code="not_found", param="id"
            )
        opinion = body.model_dump(exclude={"id", "user"})
        feedback = Feedback(body.id, request.state.key, body.user or None, time.time(), **opinion)
        await asyncio.to_thread(service.store.feedback.put, feedback)
        return json_response({"object": "feedback", **body.model_dump(exclude_none=True)})

    return router
