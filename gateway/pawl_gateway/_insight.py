"""The admin routes that say how an agent is doing, and what it has to work with."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from pawl_agent._agents import Agent
from pawl_core._config import Config
from pawl_core._config.learning import BUNDLED_ENVIRONMENTS
from pawl_core._http.apps import json_response
from pawl_core._http.bodies import read_body
from pawl_core._http.streams import while_connected
from pawl_core._insight.review import review_queue
from pawl_core._insight.status import status
from pawl_core._records import Json, Run
from pawl_gateway._admin import Limit, listing
from pawl_gateway._comparing import Comparison
from pawl_gateway._service import Service

Hours = Annotated[float | None, Query(gt=0, le=24 * 366)]

_RUNS_SEARCHED = 100


def insight_routes(service: Service, config: Config) -> APIRouter:
    router = APIRouter(prefix="/admin/agents/{name}")
    store, named_agent = service.store, Depends(service.runtime.agent)

    @router.get("/status")
    def agent_status(agent: Agent = named_agent, hours: Hours = None) -> Response:
        return json_response(status(config, store, agent.name, hours and hours * 3600))

    @router.get("/review")
    def review(agent: Agent = named_agent, limit: Limit = 20) -> Response:
        return listing(review_queue(store, agent.name, limit))

    @router.get("/tools")
    def tools(agent: Agent = named_agent) -> Response:
        return listing(
            [
                {"description": None, **tool.definition["function"], "server": tool.server}
                | {"needs_approval": tool.needs_approval}
                for tool in agent.tools.values()
            ]
        )

    @router.get("/environments")
    def environments(agent: Agent = named_agent) -> Response:
        runs, names = store.runs.newest(agent.name, _RUNS_SEARCHED), [*config.environments, *BUNDLED_ENVIRONMENTS]
        return listing([_describe_environment(config, agent, name, runs) for name in dict.fromkeys(names)])

    @router.post("/compare")
    async def compare(request: Request, agent: Agent = named_agent) -> Response:
        comparison = await read_body(request, Comparison)
        return listing(await while_connected(request, comparison.carry_out(service, agent)))

    return router


def _describe_environment(config: Config, agent: Agent, name: str, runs: list[Run]) -> Json:
    practice = agent.config.practice
    rates = [(run, run.metrics.get("practice", {}).get("passed", {}).get(name)) for run in runs]
    return {
        "name": name,
        "bundled": not (name in config.environments and config.environments[name].file),
        "practised": bool(practice and name in practice.environments),
        "must_pass": name in agent.config.must_pass,
        "runs": [{"id": run.id, "version": run.version, "passed": rate} for run, rate in rates if rate is not None],
    }
