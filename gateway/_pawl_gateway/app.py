"""Puts the gateway together."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial

from fastapi import Depends, FastAPI, Response
from starlette.types import ASGIApp

from _pawl_agent import Runtime
from _pawl_core import ApiError
from _pawl_core.config import Config, McpServer
from _pawl_core.http import json_response, new_app, with_shortcut
from _pawl_gateway.admin.commands import command_routes
from _pawl_gateway.admin.keys import audit_request, key_routes
from _pawl_gateway.admin.lessons import lesson_routes
from _pawl_gateway.admin.metrics import metrics_routes
from _pawl_gateway.admin.read import read_routes
from _pawl_gateway.admin.status import status_routes
from _pawl_gateway.api.chat import CHAT_PATH, chat_routes, create_chat_completion
from _pawl_gateway.api.feedback import feedback_routes
from _pawl_gateway.api.mcp import create_mcp_server
from _pawl_gateway.api.responses.routes import response_routes
from _pawl_gateway.auth.capacity import Capacity
from _pawl_gateway.auth.keyring import EnvironmentKeys, Keyring
from _pawl_gateway.auth.middleware import AuthMiddleware
from _pawl_gateway.console.routes import console_routes
from _pawl_gateway.inference.service import InferenceService
from _pawl_gateway.leader import LeaderTasks
from _pawl_gateway.telemetry.counters import counting_responses
from _pawl_store import Store


def create_app(config: Config, servers: Mapping[str, McpServer], store: Store, keys: EnvironmentKeys) -> ASGIApp:
    store.registry.require_pins_servable(config.agents)
    runtime = Runtime(config, servers, store)
    service = InferenceService(config, runtime, store)
    leader_tasks = LeaderTasks(service)
    mcp_server, mcp_routes = create_mcp_server(service)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with (
            service.rate_limiter.running(),
            runtime.running(),
            leader_tasks.running(),
            mcp_server.session_manager.run(),
        ):
            yield
            await service.log_writer.close()
            await asyncio.to_thread(service.telemetry.close)

    app = new_app(lifespan=lifespan)
    for client_routes in (chat_routes, feedback_routes, response_routes):
        app.include_router(client_routes(service))
    # The outcome is logged before the reply is sent.
    audited = [Depends(partial(audit_request, store.audit), scope="function")]
    for routes in (read_routes, status_routes, command_routes, lesson_routes, key_routes):
        app.include_router(routes(service), dependencies=audited)
    app.include_router(metrics_routes(service))
    app.router.routes.extend([*mcp_routes, *console_routes()])

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        service.check_store()
        replicas = runtime.pool.replicas
        if not any(replica.is_reachable for replica in replicas):
            await asyncio.gather(*(replica.check() for replica in replicas))
        if not any(replica.is_reachable for replica in replicas):
            # This route needs no key, so it gives no addresses.
            raise ApiError(503, "No engine is answering. Check engine.urls.", code="engine_unavailable")
        if not runtime.mcp_hub.ready.is_set():
            raise ApiError(503, "The MCP servers are still starting.", code="starting")
        down = sum(connection.error is not None for connection in runtime.mcp_hub.connections.values())
        faulty = sum(replica.problem is not None for replica in replicas)
        return json_response({"status": "ok", "mcp_servers_down": down, "engines_down": faulty})

    # A request passes through these from the last to the first. Chat skips FastAPI's routing, which costs CPU.
    routed = with_shortcut(app, CHAT_PATH, partial(create_chat_completion, service))
    limited, keyring = Capacity(routed, config.gateway.max_requests), Keyring(keys, store.keys, service.ids)
    authenticated = AuthMiddleware(limited, keyring, service.rate_limiter, config.gateway.cors_origins)
    return counting_responses(authenticated, service.telemetry.counters)
