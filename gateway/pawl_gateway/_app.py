"""Puts the gateway together."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial

from fastapi import Depends, FastAPI, Response
from starlette.types import ASGIApp

from pawl_agent._runtime import Runtime
from pawl_core._config import Config
from pawl_core._errors import ApiError
from pawl_core._http.apps import json_response, new_app, with_shortcut
from pawl_core._mcp_file import McpServer
from pawl_core._store import Store
from pawl_gateway._admin import admin_routes
from pawl_gateway._auditing import Audited
from pawl_gateway._capacity import Capacity
from pawl_gateway._chat import CHAT, chat_routes, complete
from pawl_gateway._console_routes import console_routes
from pawl_gateway._feedback import feedback_routes
from pawl_gateway._guard import Guard
from pawl_gateway._insight import insight_routes
from pawl_gateway._keyring import GivenKeys, Keyring
from pawl_gateway._keys import key_routes
from pawl_gateway._lessons import lesson_routes
from pawl_gateway._mcp_server import create_mcp_server
from pawl_gateway._orders import order_routes
from pawl_gateway._responses.routes import response_routes
from pawl_gateway._service import Service
from pawl_gateway._steward import Steward
from pawl_gateway._telemetry.counters import counting_responses
from pawl_gateway._telemetry.metrics import metrics_routes


def create_app(config: Config, servers: Mapping[str, McpServer], store: Store, keys: GivenKeys) -> ASGIApp:
    store.registry.require_pins_servable(config.agents)
    runtime = Runtime(config, servers, store)
    service = Service(config, runtime, store)
    steward = Steward(config, service)
    mcp_server, mcp_routes = create_mcp_server(service)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with service.meter.running(), runtime.running(), steward.running(), mcp_server.session_manager.run():
            yield
            await service.scribe.close()
            await asyncio.to_thread(service.telemetry.close)

    app = new_app(lifespan=lifespan)
    for client_routes in (chat_routes, feedback_routes, response_routes):
        app.include_router(client_routes(service))
    # The outcome is logged before the reply is sent.
    audited = [Depends(Audited(store.audit), scope="function")]
    for routes in (admin_routes, insight_routes, order_routes):
        app.include_router(routes(service, config), dependencies=audited)
    app.include_router(lesson_routes(service), dependencies=audited)
    app.include_router(key_routes(store, config), dependencies=audited)
    app.include_router(metrics_routes(service))
    app.router.routes.extend([*mcp_routes, *console_routes()])

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        service.check_store()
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

    routed = Capacity(with_shortcut(app, CHAT, partial(complete, service)), config.gateway.max_requests)
    guarded = Guard(routed, Keyring(keys, store.keys, service.ids), service.meter, config.gateway.cors_origins)
    return counting_responses(guarded, service.telemetry.counters)
