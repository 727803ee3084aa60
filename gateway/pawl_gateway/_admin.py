"""The operator's routes. Those that only read the store are plain functions, which FastAPI runs in a thread."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel, ConfigDict

from pawl_agent._agents import Agent
from pawl_agent._replica import Replica
from pawl_core._config import Config
from pawl_core._errors import ApiError
from pawl_core._http import json_response, read_body
from pawl_core._records import Json, Version, VersionState
from pawl_gateway._service import Service

Limit = Annotated[int, Query(ge=1, le=1000)]


class Choice(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: str | None = None


def admin_routes(service: Service, config: Config) -> APIRouter:
    router = APIRouter(prefix="/admin")
    store, runtime = service.store, service.runtime
    named_agent = Depends(runtime.agent)

    def describe(agent: Agent) -> Json:
        line = store.registry.line(agent.name)
        return {
            "name": agent.name,
            "live": line.live,
            "head": line.head,
            "base_model": config.engine.model,
            "revision": agent.revision,
            "tools": list(agent.tools),
            "mcp_servers": {name: runtime.hub.connections[name].error or "ok" for name in agent.config.mcp_servers},
            "backlog": store.ratings.backlog(agent.name),
            "last_run": next(iter(store.runs.newest(agent.name, 1)), None),
        }

    async def choose(agent: Agent, name: str, *, rollback: bool) -> Response:
        version = await runtime.router.find(agent.name, name)
        with runtime.router.lease(version):
            if version:
                await runtime.pool.prepare(version)
            await asyncio.to_thread(store.registry.choose, agent.name, name, rollback=rollback)
            await runtime.router.refresh_everywhere(agent.name)
        return json_response(await asyncio.to_thread(describe, agent))

    @router.get("/engines")
    async def engines() -> Response:
        return _listing([_describe_replica(replica) for replica in runtime.pool.replicas])

    @router.get("/interactions")
    def interactions(agent: str | None = None, before: str | None = None, limit: Limit = 50) -> Response:
        return _listing(store.interactions.newest(agent, before, limit))

    @router.get("/interactions/{interaction_id}")
    def interaction(interaction_id: str) -> Response:
        if (record := store.interactions.get(interaction_id)) is None:
            raise ApiError(404, "No finished interaction has this id.", code="not_found")
        feedback = [{k: v for k, v in vars(f).items() if v is not None} for f in store.feedback.of(interaction_id)]
        return json_response(vars(record) | {"feedback": feedback, "learning": store.ratings.outcome(interaction_id)})

    @router.get("/agents")
    async def agents() -> Response:
        return _listing([await asyncio.to_thread(describe, await runtime.agent(name)) for name in config.agents])

    @router.get("/agents/{name}")
    def agent(agent: Agent = named_agent) -> Response:
        return json_response(describe(agent))

    @router.get("/agents/{name}/versions")
    def versions(agent: Agent = named_agent) -> Response:
        return _listing([_without_probe(version) for version in store.registry.versions(agent.name)])

    @router.get("/agents/{name}/versions/{version}")
    def version(version: str, agent: Agent = named_agent) -> Response:
        if (record := store.registry.version(agent.name, version)) is None:
            raise ApiError(404, f"The agent {agent.name} has no version {version!r}.", code="not_found")
        return json_response(vars(record) | {"trained_on": store.registry.trained_on(agent.name, version)})

    @router.get("/agents/{name}/runs")
    def runs(agent: Agent = named_agent, limit: Limit = 50) -> Response:
        return _listing(store.runs.newest(agent.name, limit))

    @router.post("/agents/{name}/train")
    def train(agent: Agent = named_agent) -> Response:
        return json_response(store.runs.request(agent.name, "request"), 202)

    @router.get("/runs/{run_id}")
    async def run(run_id: str) -> Response:
        if (record := await asyncio.to_thread(store.runs.get, run_id)) is None:
            raise ApiError(404, "No run has this id.", code="not_found")
        if record.status == "done":
            # Whoever reads `done` may rely on the very next request, to any gateway.
            await runtime.router.refresh_everywhere(record.agent)
        return json_response(record)

    @router.post("/agents/{name}/promote")
    async def promote(request: Request, agent: Agent = named_agent) -> Response:
        name = (await read_body(request, Choice)).version
        if name is None:
            made = await asyncio.to_thread(store.registry.versions, agent.name)
            if not made or made[-1].state is VersionState.REFUSED:
                raise ApiError(409, f"{agent.name} has no new version to promote.")
            name = made[-1].name
        return await choose(agent, name, rollback=False)

    @router.post("/agents/{name}/rollback")
    async def rollback(request: Request, agent: Agent = named_agent) -> Response:
        name = (await read_body(request, Choice)).version
        name = name or await asyncio.to_thread(store.registry.rollback_target, agent.name)
        return await choose(agent, name, rollback=True)

    return router


def _listing(items: object) -> Response:
    return json_response({"object": "list", "data": items})


def _describe_replica(replica: Replica) -> Json:
    adapters = sorted(replica.proven | replica.vouched)
    return {"name": replica.name, "problem": replica.problem, "requests": replica.requests, "adapters": adapters}


def _without_probe(version: Version) -> Json:
    return {field: value for field, value in vars(version).items() if field != "probe"}
