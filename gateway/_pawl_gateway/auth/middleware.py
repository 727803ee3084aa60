"""Authenticates each request before it is routed. Any path that is not named here needs an admin key."""

from collections.abc import Awaitable, Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from _pawl_core import ApiError
from _pawl_core.http import error_response, require_local_origin
from _pawl_gateway.auth.keyring import ANONYMOUS, LOCAL_ADMIN, Keyring, unauthorised
from _pawl_gateway.auth.rate_limits import RateLimiter
from _pawl_gateway.console.routes import is_console
from _pawl_store import Key

_PAWLS_HEADERS = (
    "x-pawl-estimated",
    "x-pawl-version",
    "x-pawl-ignored",
    "x-pawl-added",
    "x-pawl-id",
    "x-pawl-upstream-id",
)
_READS = ("GET", "HEAD")
_NO_LOCAL_KEY = (
    "The admin routes need a key. With none set, the gateway made one: it is in the console link that `pawl up` "
    "printed, and in pawl/admin-key-PORT under ~/.local/state or $XDG_STATE_HOME. "
    "Send it as `Authorization: Bearer KEY`."
)


def is_for_clients(path: str) -> bool:
    return path.startswith(("/v1/", "/mcp/")) or path in ("/v1", "/mcp")


def key_of(request: Request) -> Key:
    key: Key = request.scope["state"]["key"]
    return key


def keyring_of(request: Request) -> Keyring:
    keyring: Keyring = request.scope["state"]["keyring"]
    return keyring


def headers_of(request: Request) -> dict[str, str]:
    """Returns the headers as a dict, which is faster than Starlette's list."""
    headers: dict[str, str] = request.scope["state"]["headers"]
    return headers


def require_agent(key: Key, agent: str | None) -> None:
    if not key.covers(agent):
        raise _forbidden(f"The key {key.name} is for these agents only: {', '.join(key.agents)}.")


class AuthMiddleware:
    """Puts the `Key`, which holds no secret, in `request.state.key`, and any feedback token in `.token`."""

    def __init__(self, app: ASGIApp, keyring: Keyring, rate_limiter: RateLimiter, origins: Sequence[str]) -> None:
        self._app = app
        self._keyring = keyring
        self._rate_limiter = rate_limiter
        self._origins = origins
        # "*" matches no origin where there is no key: any web page could then run the agents' tools.
        self._named_origins = set(origins) - {"*"}
        self._with_cors = CORSMiddleware(
            self._handle,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[*_PAWLS_HEADERS, "x-should-retry", "retry-after"],
        )

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] != "http":
            return self._app(scope, receive, send)
        if self._origins and scope["path"].startswith("/v1/"):
            return self._with_cors(scope, receive, send)
        return self._handle(scope, receive, send)

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._authenticate(scope)
        except ApiError as error:
            return await error_response(error)(scope, receive, send)
        return await self._app(scope, receive, send)

    async def _authenticate(self, scope: Scope) -> None:
        # If a header is repeated, the first wins.
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in reversed(scope["headers"])}
        method, path = scope["method"], scope["path"]
        if path == "/health" or is_console(path):
            if not await self._keyring.is_required():
                require_local_origin(headers)
            return
        key, token = await self._keyring.identify(headers)
        scope["state"] |= {"key": key, "token": token, "headers": headers, "keyring": self._keyring}
        if token:
            # It does not count against the key's rate limit, or one browser could use up a whole app's requests.
            takes_back = method == "DELETE" and path.startswith("/v1/feedback/")
            if (method, path) != ("POST", "/v1/feedback") and not takes_back:
                raise _forbidden("A feedback token opens only POST /v1/feedback and DELETE /v1/feedback/{id}.")
        elif key is ANONYMOUS:
            require_local_origin(headers, self._named_origins if path.startswith("/v1/") else ())
            # A proxy on this machine can make any request look local. The metrics hold nothing of any user's.
            if not (is_for_clients(path) or path == "/metrics"):
                raise unauthorised(_NO_LOCAL_KEY)
        elif key is not LOCAL_ADMIN:
            _check_role(key, method, path)
            self._rate_limiter.count_request(key)


def _check_role(key: Key, method: str, path: str) -> None:
    if key.role == "reader" and (method not in _READS or (is_for_clients(path) and not path.startswith("/v1/models"))):
        raise _forbidden(f"The key {key.name} can only read the admin routes.")
    if is_for_clients(path):
        return
    if key.role == "client":
        raise _forbidden("This route needs an admin key: PAWL_ADMIN_KEY, or one from `pawl keys create --role admin`.")
    match path.split("/"):
        case ["", "admin", "agents", agent, *_]:
            require_agent(key, agent)
        case ["", "admin", "agents" | "interactions" | "runs", *_]:
            pass  # These routes look at the agent of each thing that they find.
        case _:
            require_agent(key, None)


def _forbidden(message: str) -> ApiError:
    return ApiError(403, message, code="insufficient_permissions")
