"""A request in no particular API dialect, and what its headers say about it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

import msgspec
from msgspec import Struct
from pydantic import BaseModel, TypeAdapter, ValidationError
from starlette.requests import Request

from _pawl_agent import NOBODY, Caller
from _pawl_core import COMPLETION, ApiError, Interaction, Json, ResponseItems
from _pawl_core.config import Config, ForwardConfig
from _pawl_gateway.auth.middleware import headers_of, key_of
from _pawl_gateway.inference.idempotency import IdempotencyKey
from _pawl_gateway.inference.toolset import Pick, RequestedServer
from _pawl_store import Key

MAX_HEADER_CHARACTERS = 256

_SWITCH = TypeAdapter(bool)
# A front end may put the job's name in the header, and leave it empty for a chat.
_NO_JOB = ("", "0", "false", "no", "off", "none")


@dataclass(slots=True)
class Origin:
    key: Key
    user: str | None
    conversation: str | None
    external_id: str | None
    background: bool
    opts_out: bool
    forwarded: Mapping[str, str] = field(repr=False)
    trace_headers: Mapping[str, str] = field(default_factory=dict)
    # An interaction whose tool results answer this one's calls, so that no tool acts twice.
    results_from: str | None = None

    @classmethod
    def of(cls, request: Request, config: Config, user: str | None) -> Self:
        """The user's header wins over the body's field, since a front end sets it where a user cannot."""
        names, headers = config.headers, headers_of(request)
        forwarded = _forwarded(headers, config.mcp.forward.values())
        return cls(
            key=key_of(request),
            user=named_in(headers, names.user) or user or None,
            conversation=named_in(headers, names.conversation),
            external_id=named_in(headers, names.external_id),
            background=headers.get(names.background, "").lower() not in _NO_JOB,
            opts_out="x-pawl-train" in headers and _opts_out(headers["x-pawl-train"]),
            forwarded=forwarded,
            trace_headers=_trace_headers(headers) if "traceparent" in headers else {},
            results_from=named_in(headers, "x-pawl-results-from"),
        )

    @property
    def caller(self) -> Caller:
        return Caller(self.user, self.forwarded) if self.user or self.forwarded else NOBODY

    def attempt(self, request: Request, body: BaseModel) -> IdempotencyKey:
        """The same body from another caller is another request."""

        def sent() -> Json:
            fields = body.model_dump(exclude_unset=True)
            in_headers = [self.user != fields.get("user") and self.user, self.conversation, self.forwarded]
            return fields | {"": in_headers} if any(in_headers) else fields

        return IdempotencyKey(self.key.name, headers_of(request), sent)


@dataclass(frozen=True)
class Seen:
    """What a client knows of an earlier reply, beyond the one message."""

    interaction: str | None
    transcript: list[Json]


class InferenceRequest(Struct, frozen=True):
    model: str
    origin: Origin
    messages: list[Json]
    tools: list[Json]
    sampling: Json
    metadata: Json
    stream: bool
    attempt: IdempotencyKey
    logprobs: bool = False
    store: bool = True
    choices: int = 1
    id_prefix: str = COMPLETION
    # For this request only, so no part of the conversation's history.
    instructions: str | None = None
    # By position in `messages`.
    seen: Mapping[int, Seen] = msgspec.field(default_factory=dict)
    servers: list[RequestedServer] = msgspec.field(default_factory=list)
    # None: every tool.
    picks: list[Pick] | None = None
    max_calls: int | None = None
    summarise: bool = True
    # Called as the interaction is logged.
    items: Callable[[Interaction], ResponseItems] | None = None


def named_in(headers: Mapping[str, str], header: str) -> str | None:
    if not (value := headers.get(header)):
        return None
    try:
        value = value.encode("latin-1").decode()
    except UnicodeDecodeError:
        raise ApiError(400, f"The header {header} should be UTF-8.") from None
    if len(value) > MAX_HEADER_CHARACTERS:
        raise ApiError(400, f"The header {header} is over the limit of {MAX_HEADER_CHARACTERS} characters.")
    return value


def _forwarded(headers: Mapping[str, str], rules: Iterable[ForwardConfig]) -> dict[str, str]:
    forwarded = {}
    for rule in rules:
        for name in filter(headers.get, rule.headers):
            if not headers[name].isascii():
                raise ApiError(400, f"The header {name} is forwarded to a server, so it should be ASCII.")
            forwarded[name] = headers[name]
    return forwarded


def _trace_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}


def _opts_out(header: str) -> bool:
    try:
        return not _SWITCH.validate_python(header)
    except ValidationError:
        raise ApiError(400, "The header x-pawl-train should be true or false.") from None
