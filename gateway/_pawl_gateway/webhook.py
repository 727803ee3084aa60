"""Logs each decision and posts it to the operator's webhook, in order and at least once."""

import asyncio
import base64
import hmac
import html
import logging
import os
import time

import httpx2
import orjson

from _pawl_core import Decision, PawlError
from _pawl_core.config import WEBHOOK_SECRET
from _pawl_store import DecisionLog

log = logging.getLogger(__name__)

RETRY_SECONDS = 5.0

_REPLY_SECONDS = 10
_GIVE_UP_SECONDS = 86_400
_BATCH = 100


async def announce(url: str | None, decisions: DecisionLog) -> None:
    for decision in await asyncio.to_thread(decisions.unannounced, _BATCH):
        if url and time.time() < decision.created + _GIVE_UP_SECONDS and (problem := await _post(url, decision)):
            await asyncio.sleep(RETRY_SECONDS)
            raise PawlError(f"gate.webhook {problem}; it is tried again for a day")
        log.info("%s", decision.text)
        await asyncio.to_thread(decisions.mark_announced, decision)


async def _post(url: str, decision: Decision) -> str | None:
    """Posts a decision. Returns None on success, or the problem without the URL, which often holds a secret."""
    # Chat services show `text`, and take some characters for markup.
    text = html.escape(decision.text, quote=False)
    body = orjson.dumps(vars(decision) | {"text": text})
    try:
        async with (
            asyncio.timeout(_REPLY_SECONDS),
            httpx2.AsyncClient(timeout=None, trust_env=False) as http,
            http.stream("POST", url, content=body, headers=_headers(decision.id, body)) as response,
        ):
            return None if response.is_success else f"answered {response.status_code}"
    except (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError) as error:
        return f"did not answer ({type(error).__name__})"


def _headers(message_id: str, body: bytes) -> dict[str, str]:
    """Returns the headers of the Standard Webhooks specification, with a signature if a secret is set."""
    sent = str(int(time.time()))
    headers = {"content-type": "application/json", "webhook-id": message_id, "webhook-timestamp": sent}
    if secret := os.environ.get(WEBHOOK_SECRET, "").strip():
        key = base64.b64decode(secret.removeprefix("whsec_")) if secret.startswith("whsec_") else os.fsencode(secret)
        signature = hmac.digest(key, f"{message_id}.{sent}.".encode() + body, "sha256")
        headers["webhook-signature"] = f"v1,{base64.b64encode(signature).decode()}"
    return headers
