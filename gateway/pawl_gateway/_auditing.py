"""Puts each admin request that can change something into the audit log. One that cannot be logged is not run."""

import asyncio
from collections.abc import AsyncIterator

from fastapi import Request

from pawl_core._errors import ApiError
from pawl_core._http.bodies import read_object
from pawl_core._store.audit import AuditLog
from pawl_gateway._guard import key_of


class Audited:
    """A dependency of the admin routes."""

    def __init__(self, log: AuditLog) -> None:
        self._log = log

    async def __call__(self, request: Request) -> AsyncIterator[None]:
        if request.method in ("GET", "HEAD"):
            yield
            return
        action, outcome = f"{request.method} {request.scope['path']}", "failed"
        entry = await asyncio.to_thread(self._log.begin, key_of(request).name, action, await read_object(request))
        try:
            yield
            outcome = "done"
        except ApiError as error:
            outcome = "refused" if error.status < 500 else "failed"
            raise
        finally:
            await asyncio.to_thread(self._log.end, entry, outcome)
