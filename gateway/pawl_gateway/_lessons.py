"""The operator's routes for lessons. A change is in effect here when it is answered, and elsewhere within seconds."""

import asyncio

from fastapi import APIRouter, Depends, Request, Response

from pawl_agent._agents import Agent
from pawl_core._http.apps import json_response
from pawl_core._http.bodies import read_body
from pawl_core._lessons import Writing, find, listed
from pawl_gateway._admin import listing
from pawl_gateway._service import Service


def lesson_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/admin/agents/{name}/lessons")
    store, book = service.store, service.runtime.lessons
    named_agent = Depends(service.runtime.agent)

    @router.get("")
    async def lessons(agent: Agent = named_agent) -> Response:
        await book.refresh()
        return listing(await asyncio.to_thread(listed, service.config, store, agent.name))

    @router.post("")
    async def add(request: Request, agent: Agent = named_agent) -> Response:
        lesson = await asyncio.to_thread((await read_body(request, Writing)).add, store, agent.name)
        await book.refresh()
        return json_response(lesson, 201)

    @router.post("/{lesson_id}")
    async def edit(lesson_id: str, request: Request, agent: Agent = named_agent) -> Response:
        lesson = await asyncio.to_thread((await read_body(request, Writing)).edit, store, agent.name, lesson_id)
        await book.refresh()
        return json_response(lesson)

    @router.delete("/{lesson_id}")
    async def forget(lesson_id: str, agent: Agent = named_agent) -> Response:
        await asyncio.to_thread(store.lessons.forget, await asyncio.to_thread(find, store, agent.name, lesson_id))
        await book.refresh()
        return json_response({"id": lesson_id, "deleted": True})

    return router
