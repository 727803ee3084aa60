"""Reads ratings from Open WebUI. Written against 0.12.4: `routers/evaluations.py` and `models/feedbacks.py`."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import httpx2
from pydantic import BaseModel, Field, ValidationError

from pawl_clients._apps.api import ClientError, web_address, without_password
from pawl_clients._apps.terminal import as_line
from pawl_clients._records import Json

KEY_VARIABLE = "OPEN_WEBUI_API_KEY"
# This route is not paginated. `/feedbacks/list` is, but its order has ties, so paging can miss a rating.
_EXPORT = "/api/v1/evaluations/feedbacks/all/export"
_TIMEOUT = httpx2.Timeout(600, connect=10)


class _Data(BaseModel):
    rating: Literal[1, -1, "1", "-1"]
    model_id: str | None = None
    reason: str | None = None
    comment: str | None = None


class _Meta(BaseModel):
    message_id: str = Field(min_length=1)


class WebUiRating(BaseModel):
    id: str
    user_id: str
    type: Literal["rating"]
    data: _Data
    meta: _Meta
    created_at: int
    updated_at: int
    # The reply's text when it was rated, if the record has it.
    shown: str | None = None

    def as_feedback(self) -> Json:
        """Returns the body for `POST /v1/feedback`."""
        target = {"id": self.meta.message_id, "user": self.user_id, "shown": self.shown}
        rating = "up" if int(self.data.rating) > 0 else "down"
        comment = ": ".join(filter(None, [self.data.reason, self.data.comment]))
        return target | {"rating": rating, "comment": comment, "given_at": self.updated_at}


@dataclass(frozen=True)
class Export:
    """Each user's latest thumb on each message, and a count of the records that hold none."""

    thumbs: list[WebUiRating]
    unusable: int
    # The message and user of every record with a rating, even one that cannot be read in full.
    rated: set[tuple[str, str]]


def read_export(url: str) -> Export:
    items, records, rated = _download(url), [], set()
    for item in items:
        match item:
            case {"meta": {"message_id": str(message)}, "user_id": str(user), "data": {"rating": rating}} if rating:
                rated.add((message, user))
        # Any user may post a record of any shape, and one of those must not hold up the rest.
        with suppress(ValidationError):
            records.append(WebUiRating.model_validate(item))
    # Open WebUI makes a second record when it fails to update the first. Sending both would flip the rating each time.
    records.sort(key=lambda record: (record.updated_at, record.created_at, record.id))
    latest = {(record.user_id, record.meta.message_id): record for record in records}
    return Export(list(latest.values()), len(items) - len(records), rated)


def address_of(url: str) -> str:
    return without_password(web_address(url)).rstrip("/")


def _download(url: str) -> list[Any]:
    # A user and password in the URL would replace the key.
    address, key = address_of(url), _key()
    try:
        response = httpx2.get(address + _EXPORT, headers={"Authorization": f"Bearer {key}"}, timeout=_TIMEOUT)
    except httpx2.RequestError as error:
        raise ClientError(f"cannot read from Open WebUI at {address}: {str(error) or repr(error)}") from error
    if not response.is_success:
        raise ClientError(f"Open WebUI at {address} answered {response.status_code}{_advice(response)}")
    with suppress(ValueError):
        if isinstance(items := json.loads(response.content, object_hook=_without_snapshot), list):
            return items
    # Open WebUI serves its web page on any path that it does not know.
    raise ClientError(f"{address} did not answer with a list of ratings; give the address of Open WebUI's home page")


def _key() -> str:
    if not (key := os.environ.get(KEY_VARIABLE, "").strip()):
        raise ClientError(f"set {KEY_VARIABLE} to the API key of an Open WebUI admin")
    # Otherwise the HTTP library's error message would quote the key.
    if not (key.isascii() and key.isprintable()):
        raise ClientError(f"{KEY_VARIABLE} holds characters that no key has")
    return key


def _advice(response: httpx2.Response) -> str:
    if response.status_code == 401:
        return f"; {KEY_VARIABLE} must be a valid key of an admin"
    if response.status_code == 403:
        return f"; enable its API keys and, if they are restricted, allow the endpoint {_EXPORT}"
    if response.has_redirect_location:
        target = as_line(response.headers["location"].removesuffix(_EXPORT))
        return f", a redirect to {target}; the key is sent only to the address that you give"
    return f" for {_EXPORT}"


def _without_snapshot(fields: Json) -> Json:
    """Each record carries a copy of its whole chat, of which only the rated reply need stay in memory."""
    snapshot = fields.pop("snapshot", None)
    with suppress(KeyError, TypeError):
        messages = snapshot["chat"]["chat"]["history"]["messages"]
        fields["shown"] = messages[fields["meta"]["message_id"]]["content"] or None
    return fields
