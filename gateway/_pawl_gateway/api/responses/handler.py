"""Answers one request for a response, whole or as a stream."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from itertools import count

from fastapi import Request

from _pawl_agent import Event
from _pawl_core import RESPONSE, ApiError, Interaction, Json, ResponseItems
from _pawl_core.http import Write, sse
from _pawl_gateway.api.fields import ignored_header
from _pawl_gateway.api.responses.envelope import as_response
from _pawl_gateway.api.responses.items import as_listed, response_of
from _pawl_gateway.api.responses.messages import as_messages
from _pawl_gateway.api.responses.output import OutputBuilder, replayed
from _pawl_gateway.api.responses.request import ResponseRequest
from _pawl_gateway.auth.middleware import key_of
from _pawl_gateway.inference.request import InferenceRequest, Origin
from _pawl_gateway.inference.service import InferenceService
from _pawl_gateway.inference.toolset import Toolset


class ResponseHandler:
    def __init__(self, service: InferenceService, request: Request, body: ResponseRequest) -> None:
        self._service, self._request, self._body = service, request, body
        self._items: ResponseItems | None = None
        self.headers = ignored_header(body.ignored)

    async def whole(self) -> Json:
        async def drop(_: Json) -> None:
            pass

        return await self._answer(drop)

    async def stream(self, write: Write) -> None:
        numbers = count()

        async def send(event: Json) -> None:
            await write(f"event: {event['type']}\n".encode() + sse(event | {"sequence_number": next(numbers)}))

        await self._answer(send)

    async def _answer(self, send: Callable[[Json], Awaitable[None]]) -> Json:
        body, is_new = self._body, False
        interaction: Interaction | None = None
        origin, given = await self._gather()
        settings = body.settings()
        output = OutputBuilder(settings, given, logprobs=body.wants_logprobs)

        async def listen(current: Interaction, event: Event | Toolset) -> None:
            nonlocal interaction, is_new
            if interaction is None:
                interaction, is_new = current, isinstance(event, Toolset)
                self.headers["x-pawl-version"] = interaction.version
                for kind in ("created", "in_progress"):
                    await send({"type": f"response.{kind}", "response": as_response(interaction, settings, None)})
            if is_new:
                output.add(interaction, event)
            while output.pending:
                await send(output.pending.pop(0))

        try:
            await self._service.answer(self._ask(origin, given, output), listen)
        except ApiError as error:
            if interaction is None or not body.stream:
                raise
            interaction.status, interaction.error = "failed", str(error)
            output.pending.append({"type": "error", "code": error.code, "message": str(error), "param": error.param})
        assert interaction
        items = self._items or await asyncio.to_thread(self._stored, interaction.id, "Idempotency-Key")
        response = as_response(interaction, items.settings, items.output)
        for each in output.pending if is_new else replayed(response["output"]):
            await send(each)
        await send({"type": f"response.{response['status']}", "response": response})
        return response

    def _ask(self, origin: Origin, given: list[Json], output: OutputBuilder) -> InferenceRequest:
        def finish(interaction: Interaction) -> ResponseItems:
            self._items = output.finish(interaction)
            return self._items

        body, (messages, seen) = self._body, as_messages(given)
        if not messages:
            raise ApiError(400, "input: give some text, or a list of items with a message in it.", param="input")
        return InferenceRequest(
            model=body.model,
            origin=origin,
            messages=messages,
            tools=body.functions,
            sampling=body.sampling(),
            metadata=body.metadata,
            stream=body.stream,
            attempt=origin.attempt(self._request, body),
            logprobs=body.wants_logprobs,
            store=body.store,
            id_prefix=RESPONSE,
            instructions=body.instructions,
            seen=seen,
            servers=body.servers,
            picks=body.picks,
            max_calls=body.max_tool_calls,
            summarise=body.truncation == "auto",
            items=finish,
        )

    async def _gather(self) -> tuple[Origin, list[Json]]:
        body = self._body
        origin = Origin.of(self._request, self._service.config, body.user or body.safety_identifier)
        if body.previous_response_id or any(item.type == "item_reference" for item in body.input):
            return await asyncio.to_thread(self._with_stored_items, origin)
        return origin, [as_listed(item, position) for position, item in enumerate(body.input)]

    def _with_stored_items(self, origin: Origin) -> tuple[Origin, list[Json]]:
        """What is taken from a response stays its user's, so that erasing that user erases it here too."""
        given: list[Json] = []
        sources: dict[str, ResponseItems] = {}
        if previous := self._body.previous_response_id:
            sources[previous] = self._stored(previous, "previous_response_id")
            given = sources[previous].input + sources[previous].output
        for item in self._body.input:
            if item.type != "item_reference":
                given.append(as_listed(item, len(given)))
                continue
            if (source := response_of(item.id) or item.id) not in sources:
                sources[source] = self._stored(source, "input")
            if not (found := [each for each in sources[source].output if each["id"] == item.id]):
                raise ApiError(400, f"input: no stored item has the id {item.id}.", param="input")
            given += found
        for earlier in sources.values():
            if origin.user and earlier.user and origin.user != earlier.user:
                raise ApiError(400, "This request continues a response that is another user's.", param="user")
            origin = replace(origin, user=origin.user or earlier.user)
        return origin, given

    def _stored(self, response_id: str, param: str) -> ResponseItems:
        if items := self._service.store.interactions.items(response_id, key_of(self._request).sees_only):
            return items
        message = f"{param}: no response is stored as {response_id[:80]!r}."
        message += " It may have had store: false, or have been deleted."
        raise ApiError(400, message, code="previous_response_not_found", param=param)
