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

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class StoreUnavailableError(ApiError):
    """What was being written was not acknowledged. The store may come back by itself."""

    def __init__(self, message: str) -> None:
        super().__init__(503, message, code="store_unavailable")


def first_line(error: BaseException) -> str:
    """A library's error in one line, looking through the groups that task groups wrap it in."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def describe_invalid(errors: Sequence[Any]) -> tuple[str, str]:
    """The key that Pydantic's first complaint is about, and a sentence that names it."""
    error = errors[0]
    key = ".".join(map(str, error["loc"]))
    problem = "unknown key" if error["type"] == "extra_forbidden" else error["msg"].removeprefix("Value error, ")
    return key, f"{key}: {problem}" if key else problem
