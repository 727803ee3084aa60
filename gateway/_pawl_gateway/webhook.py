"""Logs each decision and posts it to the operator's webhook, in order and at least once."""

import asyncio
import base64
import hmac
import logging
import os
import time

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
    """Returns what went wrong, without the URL, which often holds a secret."""
    import aiohttp  # Slow to import, and most gateways have no webhook.

    # Chat services show `text`, and take some characters for markup.
    text = decision.text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    body = orjson.dumps(vars(decision) | {"text": text})
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_REPLY_SECONDS)) as session,
            session.post(url, data=body, headers=_headers(decision.id, body), allow_redirects=False) as response,
        ):
            return None if 200 <= response.status < 300 else f"answered {response.status}"
    except (aiohttp.ClientError, TimeoutError) as error:
        return f"did not answer ({type(error).__name__})"


def _headers(message_id: str, body: bytes) -> dict[str, str]:
    """As in the Standard Webhooks specification."""
    sent = str(int(time.time()))
    headers = {"content-type": "application/json", "webhook-id": message_id, "webhook-timestamp": sent}
    if secret := os.environ.get(WEBHOOK_SECRET, "").strip():
        key = base64.b64decode(secret.removeprefix("whsec_")) if secret.startswith("whsec_") else os.fsencode(secret)
        signature = hmac.digest(key, f"{message_id}.{sent}.".encode() + body, "sha256")
        headers["webhook-signature"] = f"v1,{base64.b64encode(signature).decode()}"
    return headers
