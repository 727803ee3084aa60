"""The operator's routes for keys and the audit log. A change to a key is answered once it holds on every gateway."""

import asyncio
from collections.abc import AsyncIterator

from fastapi import APIRouter, Request, Response

from _pawl_control import CreateKey, describe_keys, revoke_key, rotate_key
from _pawl_core import ApiError
from _pawl_core.http import json_response, read_body, read_object
from _pawl_gateway.admin.read import Limit, listing
from _pawl_gateway.auth.keyring import LOCAL_ADMIN
from _pawl_gateway.auth.middleware import key_of
from _pawl_gateway.inference.service import InferenceService
from _pawl_store import AuditLog


def key_routes(service: InferenceService) -> APIRouter:
    router, store = APIRouter(prefix="/admin"), service.store

    @router.get("/keys")
    def keys(request: Request) -> Response:
        return listing(describe_keys(store), any_set=key_of(request) is not LOCAL_ADMIN)

    @router.post("/keys")
    async def create(request: Request) -> Response:
        command = await read_body(request, CreateKey)
        return json_response(await asyncio.to_thread(command.execute, service.config, store), 201)

    @router.post("/keys/{name}/rotate")
    def rotate(name: str) -> Response:
        return json_response(rotate_key(store, name))

    @router.delete("/keys/{name}")
    def revoke(name: str) -> Response:
        return json_response(revoke_key(store, name))

    @router.get("/audit")
    def audit(before: str | None = None, limit: Limit = 50) -> Response:
        return listing(store.audit.newest(limit, before))

    return router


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
