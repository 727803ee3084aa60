"""Puts each admin request that can change something into the audit log. One that cannot be logged is not run."""

import asyncio
from collections.abc import AsyncIterator

from fastapi import Request

from _pawl_core import ApiError
from _pawl_core.http import read_object
from _pawl_gateway.auth.middleware import key_of
from _pawl_store import AuditLog


async def audit_request(log: AuditLog, request: Request) -> AsyncIterator[None]:
    """A FastAPI dependency of the admin routes."""
    if request.method in ("GET", "HEAD"):
        yield
        return
    action, outcome = f"{request.method} {request.scope['path']}", "failed"
    entry = await asyncio.to_thread(log.begin, key_of(request).name, action, await read_object(request))
    try:
        yield
        outcome = "done"
    except ApiError as error:
        outcome = "refused" if error.status < 500 else "failed"
        raise
    finally:
        await asyncio.to_thread(log.end, entry, outcome)
