"""OpenAI's two clients, with Pawl's own routes added. They differ only in `await`."""

# The SDK's `get` and `post` return a record or a coroutine, by the client, so the shared methods cannot be checked.
# mypy: disable-error-code="no-any-return"

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar
from urllib.parse import quote

import httpx2
import openai

from pawl_clients._records import Agent, Erasure, Feedback, Interaction, Json, Listing, Rating, Run, Version, Withdrawal

T = TypeVar("T")
AgentT = TypeVar("AgentT")
ErasureT = TypeVar("ErasureT")
FeedbackT = TypeVar("FeedbackT")
InteractionT = TypeVar("InteractionT")
RunT = TypeVar("RunT")
WithdrawalT = TypeVar("WithdrawalT")
_Co: TypeAlias = Coroutine[Any, Any, T]

_DEFAULT_URL = "http://127.0.0.1:8400"
_THIS_MACHINE = ("127.0.0.1", "localhost", "::1")
_POLL_SECONDS = 0.5


class _Routes(Generic[AgentT, ErasureT, FeedbackT, InteractionT, RunT, WithdrawalT]):
    """The methods that are one request each. Each returns its record or, in the async client, a coroutine of that."""

    get: Any
    post: Any
    delete: Any

    def rate(
        self,
        reply_id: str,
        rating: Rating | None = None,
        *,
        score: float | None = None,
        comment: str | None = None,
        correction: str | Json | None = None,
        user: str | None = None,
        step: int | None = None,
        call: str | None = None,
    ) -> FeedbackT:
        """Rates a reply by its completion, response or external id. Fields not given keep this rater's last values."""
        body = _without_none(id=reply_id, rating=rating, score=score, comment=comment, correction=correction, user=user)
        return self.post("/feedback", cast_to=Feedback, body=body | _without_none(step=step, call=call))

    def prefer(self, reply_id: str, to: str | Sequence[str], *, user: str | None = None) -> FeedbackT:
        """Says that a reply is better than others to the same request. With no others, it takes that back."""
        others = [to] if isinstance(to, str) else list(to)
        return self.post("/feedback", cast_to=Feedback, body=_without_none(id=reply_id, preferred_to=others, user=user))

    def withdraw(self, reply_id: str, *, user: str | None = None, copied_from: str | None = None) -> WithdrawalT:
        """Takes back all that this rater posted of a reply, or only what was `copied_from` that system."""
        query = _without_none(user=user, copied_from=copied_from)
        return self.delete(_path("feedback", reply_id), cast_to=Withdrawal, options={"params": query})

    def interaction(self, reply_id: str) -> InteractionT:
        """The log of one reply: its steps, its feedback, and whether it was learned from."""
        return self._read(Interaction, _path("interactions", reply_id))

    def agent(self, agent: str) -> AgentT:
        """Returns the agent's live version, its canary, and how many ratings wait to be trained on."""
        return self._read(Agent, _path("agents", agent))

    def run(self, run_id: str) -> RunT:
        """Returns a training run. Once its status is `done`, any change to traffic is in effect."""
        return self._read(Run, _path("runs", run_id))

    def promote(self, agent: str, version: str | None = None, *, canary: bool = False) -> AgentT:
        """Makes a version live, or the canary; by default the newest."""
        return self._command(Agent, _path("agents", agent, "promote"), version=version, canary=canary)

    def rollback(
        self, agent: str, version: str | None = None, *, keep_ratings: bool = False, if_live: str | None = None
    ) -> AgentT:
        """Goes back to a version; by default the one before the live one. With `if_live`, only from that one."""
        path = _path("agents", agent, "rollback")
        return self._command(Agent, path, version=version, keep_ratings=keep_ratings, if_live=if_live)

    def pin(self, agent: str, version: str | None = None) -> AgentT:
        """Keeps a version live until `unpin`; by default the live one."""
        return self._command(Agent, _path("agents", agent, "pin"), version=version)

    def unpin(self, agent: str) -> AgentT:
        """Lets new versions have traffic again."""
        return self._command(Agent, _path("agents", agent, "unpin"))

    def pause(self, agent: str) -> AgentT:
        """Stops learning until `resume`."""
        return self._command(Agent, _path("agents", agent, "pause"))

    def resume(self, agent: str) -> AgentT:
        """Starts learning again."""
        return self._command(Agent, _path("agents", agent, "resume"))

    def forget(
        self,
        *,
        user: str | None = None,
        interaction: str | None = None,
        now: bool = False,
        agent: str | None = None,
        key: str | None = None,
        everywhere: bool = False,
    ) -> ErasureT:
        """Erases a user or one interaction. With `now`, the versions that learned from it go at once.

        A name that several agents or keys know needs `agent` and `key` to pick one, or `everywhere`.
        """
        tenant = {"agent": agent, "key": key, "everywhere": everywhere}
        return self._command(Erasure, "/forget", user=user, interaction=interaction, now=now, **tenant)

    def _read(self: Any, kind: type, path: str, /, **query: Any) -> Any:
        options = {"headers": _admin_headers(self), "params": query}
        return self.get(_admin_url(self, path), cast_to=kind, options=options)

    def _command(self: Any, kind: type, path: str, /, **fields: Any) -> Any:
        # Never sent twice: if only the answer was lost, a second rollback would go back two versions.
        options = {"headers": _admin_headers(self), "max_retries": 0}
        return self.post(_admin_url(self, path), cast_to=kind, body=_without_none(**fields), options=options)


class Pawl(openai.OpenAI, _Routes[Agent, Erasure, Feedback, Interaction, Run, Withdrawal]):
    """`base_url` is the gateway's, with or without `/v1`. Other options are the SDK's.

    The keys default to `PAWL_API_KEY` and `PAWL_ADMIN_KEY`, never to OpenAI's variables. With no admin key, it uses the
    one that a gateway on this machine made for itself.
    """

    def __init__(
        self,
        base_url: str | httpx2.URL = _DEFAULT_URL,
        *,
        api_key: str | Callable[[], str] | None = None,
        admin_api_key: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**_connection(base_url, api_key, admin_api_key), **options)

    def rate_many(self, opinions: Sequence[Json]) -> list[Json]:
        """Posts up to 1,000 bodies of `POST /v1/feedback`. Each result, in order, is the feedback or has an `error`."""
        return self.post("/feedback/batch", cast_to=Listing[Json], body={"data": list(opinions)}).data

    def agents(self) -> list[Agent]:
        """Lists the agents, each with its live version and its canary."""
        return self._read(Listing[Agent], "/agents").data

    def versions(self, agent: str) -> list[Version]:
        """Lists the agent's versions, the oldest first."""
        return self._read(Listing[Version], _path("agents", agent, "versions")).data

    def runs(self, agent: str, *, limit: int = 50) -> list[Run]:
        """Lists the agent's training runs, the newest first."""
        return self._read(Listing[Run], _path("agents", agent, "runs"), limit=limit).data

    def train(self, agent: str, *, wait: bool = True, timeout: float | None = None) -> Run:
        """Asks for a run, and returns it once it has ended, even if it `failed`.

        After `timeout` seconds this raises `TimeoutError`, and the run goes on.
        """
        run = self._command(Run, _path("agents", agent, "train"))
        return self._wait_for_run(run.id, timeout) if wait else run

    def _wait_for_run(self, run_id: str, seconds: float | None = None) -> Run:
        started = time.monotonic()
        while _should_keep_waiting(run := self.run(run_id), started, seconds):
            time.sleep(_POLL_SECONDS)
        return run


class AsyncPawl(
    openai.AsyncOpenAI, _Routes[_Co[Agent], _Co[Erasure], _Co[Feedback], _Co[Interaction], _Co[Run], _Co[Withdrawal]]
):
    """`Pawl`, with every method awaited."""

    def __init__(
        self,
        base_url: str | httpx2.URL = _DEFAULT_URL,
        *,
        api_key: str | Callable[[], Awaitable[str]] | None = None,
        admin_api_key: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**_connection(base_url, api_key, admin_api_key), **options)

    async def rate_many(self, opinions: Sequence[Json]) -> list[Json]:
        return (await self.post("/feedback/batch", cast_to=Listing[Json], body={"data": list(opinions)})).data

    async def agents(self) -> list[Agent]:
        return (await self._read(Listing[Agent], "/agents")).data

    async def versions(self, agent: str) -> list[Version]:
        return (await self._read(Listing[Version], _path("agents", agent, "versions"))).data

    async def runs(self, agent: str, *, limit: int = 50) -> list[Run]:
        return (await self._read(Listing[Run], _path("agents", agent, "runs"), limit=limit)).data

    async def train(self, agent: str, *, wait: bool = True, timeout: float | None = None) -> Run:  # noqa: ASYNC109
        run = await self._command(Run, _path("agents", agent, "train"))
        return await self._wait_for_run(run.id, timeout) if wait else run

    async def _wait_for_run(self, run_id: str, seconds: float | None = None) -> Run:
        started = time.monotonic()
        while _should_keep_waiting(run := await self.run(run_id), started, seconds):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        return run


def root_of(url: str | httpx2.URL) -> str:
    return str(url).rstrip("/").removesuffix("/v1")


def _connection(url: str | httpx2.URL, key: object, admin_key: str | None) -> Json:
    # Neither key is ever None, or the SDK would send the user's OpenAI key in its place.
    if admin_key is None:
        admin_key = os.environ.get("PAWL_ADMIN_KEY", "").strip()
    key = key or os.environ.get("PAWL_API_KEY", "").strip() or admin_key or "none"
    return {"base_url": f"{root_of(url)}/v1", "api_key": key, "admin_api_key": admin_key}


def _admin_url(client: Pawl | AsyncPawl, path: str) -> str:
    return f"{root_of(client.base_url)}/admin{path}"


def _admin_headers(client: Pawl | AsyncPawl) -> dict[str, str]:
    """Without an admin key the API key is sent, and the gateway's error says which key it needs."""
    is_stored_key = client.api_key.startswith("pawl_")
    key = client.admin_api_key or (None if is_stored_key else _local_key(client.base_url))
    return {"Authorization": f"Bearer {key}"} if key else {}


def _local_key(url: httpx2.URL) -> str | None:
    """Reads the admin key that a local gateway made. It is not cached, as the gateway may start after the client."""
    folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "pawl"
    with suppress(OSError):
        return (folder / f"admin-key-{url.port}").read_text().strip() if url.host in _THIS_MACHINE else None
    return None


def _path(*parts: str) -> str:
    for part in parts:
        if part in ("", ".", ".."):
            raise ValueError(f"{part!r} is not a name or an id")
    return "".join(f"/{quote(part, safe='')}" for part in parts)


def _without_none(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _should_keep_waiting(run: Run, started: float, seconds: float | None) -> bool:
    if run.status not in ("queued", "running"):
        return False
    if seconds is not None and time.monotonic() - started >= seconds:
        hint = "; is a learner running?" if run.status == "queued" else ""
        raise TimeoutError(f"the run {run.id} is still {run.status} after {seconds:g} s{hint}")
    return True
