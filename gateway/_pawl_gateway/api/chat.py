"""OpenAI's chat completions, plain and streamed, and the list of models."""

from collections.abc import Iterator
from functools import cached_property

from fastapi import APIRouter, Request, Response

from _pawl_agent import Delta, Event
from _pawl_core import ApiError, Interaction, Json, tokens_of
from _pawl_core.http import SSE_DONE, EventStream, Write, json_response, read_body, sse, while_connected
from _pawl_gateway.api.chat_request import ClientRequest
from _pawl_gateway.api.fields import ignored_header
from _pawl_gateway.auth.middleware import key_of
from _pawl_gateway.inference.request import InferenceRequest
from _pawl_gateway.inference.service import InferenceService
from _pawl_gateway.inference.toolset import Toolset

CHAT = "/v1/chat/completions"


async def complete(service: InferenceService, request: Request) -> Response:
    body = await read_body(request, ClientRequest)
    reply = _Reply(service, body, body.as_inference_request(request, service.config))
    if body.stream:
        return EventStream(reply.stream, reply.headers)
    return json_response(await while_connected(request, reply.whole()), headers=reply.headers)


def chat_routes(service: InferenceService) -> APIRouter:
    router = APIRouter()

    # Requests take a shortcut to it. It is here so that a wrong method or a stray slash is answered as elsewhere.
    @router.post(CHAT)
    async def completions(request: Request) -> Response:
        return await complete(service, request)

    @router.get("/v1/models")
    async def models(request: Request) -> Response:
        """Agents only: front ends show this list to their users, and there may be a new version every few minutes."""
        names = filter(key_of(request).covers, service.config.agents)
        return json_response({"object": "list", "data": list(map(_card, names))})

    @router.get("/v1/models/{name}")
    async def model(request: Request, name: str) -> Response:
        await service.resolve(name, key_of(request))
        return json_response(_card(name))

    return router


def _card(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "pawl"}


class _Reply:
    def __init__(self, service: InferenceService, request: ClientRequest, ask: InferenceRequest) -> None:
        self._service, self._request, self._ask = service, request, ask
        self._choices: list[Interaction] = []
        self.headers = ignored_header(request.ignored)

    async def whole(self) -> Json:
        logprobs: list[list[Json]] = []

        async def listen(interaction: Interaction, event: Event | Toolset) -> None:
            if self._begins(interaction):
                logprobs.append([])
            if isinstance(event, Delta):
                logprobs[-1] += event.logprobs

        await self._service.answer(self._ask, listen)
        choices = [
            self._choice(index, logprobs[index], each.finish_reason) | {"message": {**each.reply, "refusal": None}}
            for index, each in enumerate(self._choices)
        ]
        return {**self._head("chat.completion"), "choices": choices, "usage": self._usage()}

    async def stream(self, write: Write) -> None:
        async def listen(interaction: Interaction, event: Event | Toolset) -> None:
            if self._begins(interaction):
                # LangChain drops a chunk's own id, and keeps this one.
                opening = {"role": "assistant", "content": "", "id": interaction.id}
                await write(self._chunk(len(self._choices) - 1, opening))
            if isinstance(event, Delta):
                said = {"content": text} if (text := event.gap + event.content) else {}
                if event.reasoning:
                    said["reasoning"] = event.reasoning
                if said or event.logprobs:
                    await write(self._chunk(len(self._choices) - 1, said, event.logprobs or None))

        try:
            await self._service.answer(self._ask, listen)
        except ApiError as error:
            if not self._choices:
                raise
            await write(sse(error.body()) + SSE_DONE)
        else:
            await write(b"".join(self._endings()))

    def _endings(self) -> Iterator[bytes]:
        for index, choice in enumerate(self._choices):
            for number, call in enumerate(choice.reply.get("tool_calls", ())):
                yield self._chunk(index, {"tool_calls": [{"index": number, **call}]})
            yield self._chunk(index, {}, finish_reason=choice.finish_reason)
        if self._request.stream_options.include_usage:
            yield sse({**self._chunk_head, "choices": [], "usage": self._usage()})
        yield SSE_DONE

    def _begins(self, interaction: Interaction) -> bool:
        if self._choices and self._choices[-1] is interaction:
            return False
        self._choices.append(interaction)
        self.headers["x-pawl-version"] = interaction.version
        return True

    def _head(self, kind: str) -> Json:
        first = self._choices[0]
        return {"id": first.id, "object": kind, "created": int(first.created), "model": self._request.model}

    def _chunk(
        self, index: int, delta: Json, logprobs: list[Json] | None = None, finish_reason: str | None = None
    ) -> bytes:
        choice = self._choice(index, logprobs, finish_reason)
        choice["delta"] = delta
        return sse({**self._chunk_head, "choices": [choice]})

    @cached_property
    def _chunk_head(self) -> Json:
        return self._head("chat.completion.chunk")

    def _choice(self, index: int, logprobs: list[Json] | None, finish_reason: str | None) -> Json:
        wanted = self._request.logprobs and logprobs is not None
        shown = {"content": logprobs, "refusal": None} if wanted else None
        choice = {"index": index, "logprobs": shown, "finish_reason": finish_reason}
        # Each choice is an interaction, and is rated by its own id.
        return choice | {"id": self._choices[index].id} if self._request.n > 1 else choice

    def _usage(self) -> Json:
        first, *others = self._choices
        prompt, completion = tokens_of(first.steps)
        for other in others:
            completion += tokens_of(other.steps[-1:])[1]
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
