"""The client as the commands and the benchmarks use it: with a long timeout, no retries, and any admin route."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

import click
import httpx2
import openai

from pawl_clients._client import AsyncPawl, Pawl, root_of

# No retries, so that every failure is seen and counted. A busy laptop answers a full batch slowly.
_OPTIONS: dict[str, Any] = {"max_retries": 0, "timeout": 1800}


class ClientError(click.ClickException):
    """A failure whose message names the cause. The `pawl` command shows it without a traceback."""


class GatewayClient:
    def __init__(self, url: str, admin_key: str | None = None) -> None:
        self.url = root_of(url)
        self.openai = AsyncPawl(url, admin_api_key=admin_key, **_OPTIONS)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.openai.close()

    async def rate(self, reply_id: str, *, up: bool) -> None:
        await self.openai.rate(reply_id, "up" if up else "down")

    async def command(self, path: str, **fields: Any) -> Any:
        return await self.openai._command(object, path, **fields)

    async def admin(self, path: str) -> Any:
        return await self.openai._read(object, path)

    async def train(self, agent: str) -> dict[str, Any]:
        """Asks for a run, and returns it once it has ended."""
        return (await self.openai.train(agent)).to_dict()

    async def ended(self, run_id: str) -> dict[str, Any]:
        return (await self.openai._wait_for_run(run_id)).to_dict()

    def plain_errors(self) -> AbstractContextManager[None]:
        return plain_errors(self.url)


@contextmanager
def connected(url: str) -> Iterator[Pawl]:
    """Yields a synchronous client, and turns its errors into `ClientError`."""
    with plain_errors(web_address(url)), Pawl(url, **_OPTIONS) as pawl:
        yield pawl


def web_address(url: str) -> httpx2.URL:
    try:
        address = httpx2.URL(url)
    except httpx2.InvalidURL as error:
        raise ClientError(f"the URL cannot be read: {error}") from None
    if address.scheme not in ("http", "https") or not address.host:
        raise ClientError("the URL should start with http:// or https://, and name a host")
    return address


def without_password(url: str | httpx2.URL) -> str:
    return str(httpx2.URL(url).copy_with(userinfo=b""))


@contextmanager
def plain_errors(url: str | httpx2.URL) -> Iterator[None]:
    gateway = root_of(without_password(url))
    try:
        yield
    except openai.APITimeoutError as error:
        raise ClientError(f"the gateway at {gateway} did not answer in time") from error
    except openai.APIConnectionError as error:
        raise ClientError(f"no gateway answers at {gateway}; start one with `pawl up`") from error
    except openai.AuthenticationError as error:
        raise ClientError(f"{cause(error)} It is read from PAWL_API_KEY or PAWL_ADMIN_KEY.") from error
    except openai.APIError as error:
        raise ClientError(cause(error)) from error


def cause(error: openai.APIError) -> str:
    return str(error.body.get("message", error.message)) if isinstance(error.body, dict) else error.message
