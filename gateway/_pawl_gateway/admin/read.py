"""Admin routes that read the log and the registry, or request a run. FastAPI runs the plain functions in a thread."""

import asyncio
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from _pawl_agent import Agent, Replica
from _pawl_control.status import require_local_model, version_overview, without_probe
from _pawl_core import ApiError, Feedback, Json
from _pawl_core.http import json_response
from _pawl_gateway.auth.middleware import key_of, require_agent
from _pawl_gateway.inference.service import InferenceService
from _pawl_store import LogQuery, prompt_queue

Limit = Annotated[int, Query(ge=1, le=1000)]


def describe_agent(service: InferenceService, agent: Agent) -> Json:
    config, store, connections = service.config, service.store, service.runtime.mcp_hub.connections
    teacher = service.runtime.teachers.of(agent.name)
    return {
        **version_overview(config, store, agent.name),
        "base_model": config.engine.model,
        "revision": agent.revision,
        "has_teacher": agent.config.teacher is not None,
        "needs_upstream_key": bool(teacher and teacher.provider.is_upstream and not teacher.provider.has_key),
        "conversation_header": config.headers.conversation,
        "tools": list(agent.tools),
        "mcp_servers": {
            name: connections[name].error or "ok" if name in connections else "disabled"
            for name in agent.config.mcp_servers
        },
        "backlog": store.training_queue.backlog(agent.name),
        "last_run": next(iter(store.runs.newest(agent.name, 1)), None),
    }


def read_routes(service: InferenceService) -> APIRouter:
    router = APIRouter(prefix="/admin")
    store, runtime = service.store, service.runtime
    named_agent = Depends(runtime.agent)

    @router.get("/engines")
    async def engines() -> Response:
        return listing([_describe_replica(replica) for replica in runtime.pool.replicas])

    @router.get("/interactions")
    def interactions(
        request: Request, search: Annotated[LogQuery, Depends()], before: str | None = None, limit: Limit = 50
    ) -> Response:
        key = key_of(request)
        require_agent(key, agent := search.agent or (key.agents[0] if len(key.agents) == 1 else None))
        found, more = store.search.page(replace(search, agent=agent), before, limit)
        outcomes = store.training_queue.outcomes([row["id"] for row in found])
        return listing([row | {"learning": outcomes[row["id"]]} for row in found], next=more)

    @router.get("/interactions/{interaction_id}")
    def interaction(request: Request, interaction_id: str) -> Response:
        if (record := store.interactions.get(interaction_id, images=False)) is None:
            raise ApiError(404, "No finished interaction has this id.", code="not_found")
        require_agent(key_of(request), record.agent)
        feedback = list(map(_describe_feedback, store.feedback.of(interaction_id)))
        learning = store.training_queue.outcome(interaction_id)
        return json_response(vars(record) | {"feedback": feedback, "learning": learning})

    @router.get("/interactions/{interaction_id}/turns")
    def turns(request: Request, interaction_id: str) -> Response:
        if not (found := store.conversation_search.turns_with(interaction_id)):
            raise ApiError(404, "No finished interaction has this id.", code="not_found")
        require_agent(key_of(request), found[0]["agent"])
        return listing(found)

    @router.get("/agents")
    async def agents(request: Request) -> Response:
        names = filter((key := key_of(request)).covers, service.config.agents)
        found = [await asyncio.to_thread(describe_agent, service, await runtime.agent(name)) for name in names]
        return listing(found, key={"name": key.name, "role": key.role, "agents": key.agents})

    @router.get("/agents/{name}")
    def agent(agent: Agent = named_agent) -> Response:
        return json_response(describe_agent(service, agent))

    @router.get("/agents/{name}/versions")
    def versions(agent: Agent = named_agent) -> Response:
        return listing([without_probe(version) for version in store.registry.versions(agent.name)])

    @router.get("/agents/{name}/versions/{version}")
    def version(version: str, agent: Agent = named_agent) -> Response:
        if (record := store.registry.version(agent.name, version)) is None:
            raise ApiError(404, f"The agent {agent.name} has no version {version!r}.", code="not_found")
        trained_on = store.lineage.trained_on(agent.name, version)
        decisions = store.decisions.about(agent.name, version)
        return json_response(vars(record) | {"trained_on": trained_on, "decisions": decisions})

    @router.get("/agents/{name}/decisions")
    def decisions(agent: Agent = named_agent, limit: Limit = 50) -> Response:
        return listing(store.decisions.newest(agent.name, limit))

    @router.get("/agents/{name}/runs")
    def runs(agent: Agent = named_agent, limit: Limit = 50) -> Response:
        return listing(store.runs.newest(agent.name, limit))

    @router.post("/agents/{name}/train")
    def train(agent: Agent = named_agent) -> Response:
        require_local_model(service.config, agent.name)
        return json_response(store.runs.request(agent.name, "request"), 202)

    @router.get("/runs/{run_id}")
    async def run(request: Request, run_id: str) -> Response:
        if (record := await asyncio.to_thread(store.runs.get, run_id)) is None:
            raise ApiError(404, "No run has this id.", code="not_found")
        require_agent(key_of(request), agent := record.agent.partition("@")[0])
        if record.status == "done" and record.agent == prompt_queue(agent):
            await runtime.playbooks.refresh()
        elif record.status == "done":
            # A client that reads `done` must get the new version on its very next request, from any gateway.
            await runtime.router.refresh_everywhere(record.agent)
            await asyncio.to_thread(service.erasure_manager.remove_files)
        return json_response(record)

    return router


def listing(items: object, **more: object) -> Response:
    return json_response({"object": "list", "data": items, **more})


def _describe_feedback(feedback: Feedback) -> Json:
    posted = {name: value for name, value in vars(feedback).items() if value is not None}
    return posted | ({"model_labelled": True} if feedback.is_model_labelled else {})


def _describe_replica(replica: Replica) -> Json:
    adapters = sorted(replica.proven | replica.proven_by_peers)
    return {"name": replica.name, "problem": replica.problem, "requests": replica.requests, "adapters": adapters}
