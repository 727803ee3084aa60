"""Puts the gateway together."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from fastapi import FastAPI, Response

from pawl_agent._runtime import Runtime
from pawl_core._config import Config
from pawl_core._errors import ApiError
from pawl_core._http import json_response, new_app
from pawl_core._mcp_file import McpServer
from pawl_core._store import Store
from pawl_gateway._admin import admin_routes
from pawl_gateway._chat import chat_routes
from pawl_gateway._feedback import feedback_routes
from pawl_gateway._guard import Guard, Keys
from pawl_gateway._lessons import lesson_routes
from pawl_gateway._mcp_server import create_mcp_server
from pawl_gateway._orders import order_routes
from pawl_gateway._responses.routes import response_routes
from pawl_gateway._service import Service
from pawl_gateway._steward import Steward


def create_app(config: Config, servers: Mapping[str, McpServer], store: Store, keys: Keys) -> FastAPI:
    runtime = Runtime(config, servers, store)
    service = Service(config, runtime, store)
    steward = Steward(config, service)
    mcp_server, mcp_routes = create_mcp_server(service)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with runtime.running(), steward.running(), mcp_server.session_manager.run():
            yield
            await service.drain()

    app = new_app(lifespan=lifespan)
    app.add_middleware(Guard, keys=keys)
    app.include_router(feedback_routes(service))
    app.include_router(response_routes(service))
    app.include_router(lesson_routes(service))
    for routes in (chat_routes, admin_routes, order_routes):
        app.include_router(routes(service, config))
    app.router.routes.extend(mcp_routes)

    @app.get("/health")
    async def health() -> Response:
        replicas = runtime.pool.replicas
        if not any(replica.answers for replica in replicas):
            await asyncio.gather(*(replica.check() for replica in replicas))
        if not any(replica.answers for replica in replicas):
            # This route needs no key, so it gives no addresses.
            raise ApiError(503, "No engine is answering. Check engine.urls.", code="engine_unavailable")
        if not runtime.hub.ready.is_set():
            raise ApiError(503, "The MCP servers are still starting.", code="starting")
        down = sum(connection.error is not None for connection in runtime.hub.connections.values())
        faulty = sum(replica.problem is not None for replica in replicas)
        return json_response({"status": "ok", "mcp_servers_down": down, "engines_down": faulty})

    return app
