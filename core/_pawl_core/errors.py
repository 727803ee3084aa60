"""Failures that a user can act on."""

from collections.abc import Sequence
from typing import Any


class PawlError(Exception):
    """An expected failure. Its message names the cause, so it is shown without a traceback."""


class ApiError(PawlError):
    """A failure with an HTTP status, sent in OpenAI's error shape."""

    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.headers: dict[str, str] = {}
        # Another server's body, which is sent as it is, in place of `body()`.
        self.content: bytes | None = None

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class StoreUnavailableError(ApiError):
    """The store did not acknowledge a write. It may recover by itself, so the client can retry."""

    def __init__(self, message: str) -> None:
        super().__init__(503, message, code="store_unavailable")


def status_within_reply(error: object) -> int:
    """The HTTP status of an error object that came after a 200. It is 500 unless it blames the request or the load."""
    match error:
        case {"code": 400 | 413 | 422 | 429 | "400" | "413" | "422" | "429" as code}:
            return int(code)
        case {"type": "invalid_request_error" | "BadRequestError"}:
            return 400
    return 500


def first_line(error: BaseException) -> str:
    """The first line of an error's message. Of an exception group, it takes the first exception inside."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def describe_invalid(errors: Sequence[Any]) -> tuple[str, str]:
    """Returns the dotted key of Pydantic's first error, and a message that names that key."""
    error = errors[0]
    key = ".".join(map(str, error["loc"]))
    # Pydantic's own words for the second would name a class.
    plainer = {"extra_forbidden": "unknown key", "model_type": "Input should be a valid dictionary"}
    problem = plainer.get(error["type"]) or error["msg"].removeprefix("Value error, ")
    return key, f"{key}: {problem}" if key else problem
