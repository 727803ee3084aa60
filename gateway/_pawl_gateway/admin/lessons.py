"""The operator's routes for lessons. A change is in effect here when it is answered, and elsewhere within seconds."""

import asyncio

from fastapi import APIRouter, Depends, Request, Response

from _pawl_agent import Agent
from _pawl_control.lessons import WriteLesson, describe_lessons, find_lesson
from _pawl_core.http import json_response, read_body
from _pawl_gateway.admin.read import listing
from _pawl_gateway.inference.service import InferenceService


def lesson_routes(service: InferenceService) -> APIRouter:
    router = APIRouter(prefix="/admin/agents/{name}/lessons")
    store, retriever = service.store, service.runtime.lessons
    named_agent = Depends(service.runtime.agent)

    @router.get("")
    async def lessons(agent: Agent = named_agent) -> Response:
        await retriever.refresh()
        return listing(await asyncio.to_thread(describe_lessons, service.config, store, agent.name))

    @router.post("")
    async def add(request: Request, agent: Agent = named_agent) -> Response:
        lesson = await asyncio.to_thread((await read_body(request, WriteLesson)).add, store, agent.name)
        await retriever.refresh()
        return json_response(lesson, 201)

    @router.post("/{lesson_id}")
    async def edit(lesson_id: str, request: Request, agent: Agent = named_agent) -> Response:
        lesson = await asyncio.to_thread((await read_body(request, WriteLesson)).edit, store, agent.name, lesson_id)
        await retriever.refresh()
        return json_response(lesson)

    @router.delete("/{lesson_id}")
    async def forget(lesson_id: str, agent: Agent = named_agent) -> Response:
        found = await asyncio.to_thread(find_lesson, store, agent.name, lesson_id)
        await asyncio.to_thread(store.lessons.forget, found)
        await retriever.refresh()
        return json_response({"id": lesson_id, "deleted": True})

    return router
