"""The operator's routes for keys and the audit log. A change to a key is answered once it holds on every gateway."""

import asyncio

from fastapi import APIRouter, Request, Response

from pawl_core._config import Config
from pawl_core._http.apps import json_response
from pawl_core._http.bodies import read_body
from pawl_core._key_orders import Issuing, listed, revoke, rotate
from pawl_core._store import Store
from pawl_gateway._admin import Limit, listing
from pawl_gateway._guard import key_of
from pawl_gateway._keyring import LOCAL_ADMIN


def key_routes(store: Store, config: Config) -> APIRouter:
    router = APIRouter(prefix="/admin")

    @router.get("/keys")
    def keys(request: Request) -> Response:
        return listing(listed(store), any_set=key_of(request) is not LOCAL_ADMIN)

    @router.post("/keys")
    async def create(request: Request) -> Response:
        order = await read_body(request, Issuing)
        return json_response(await asyncio.to_thread(order.carry_out, config, store), 201)

    @router.post("/keys/{name}/rotate")
    def rotate_key(name: str) -> Response:
        return json_response(rotate(store, name))

    @router.delete("/keys/{name}")
    def revoke_key(name: str) -> Response:
        return json_response(revoke(store, name))

    @router.get("/audit")
    def audit(before: str | None = None, limit: Limit = 50) -> Response:
        return listing(store.audit.newest(limit, before))

    return router
