"""OpenAI's chat completions, plain and streamed, and the list of models."""

from collections.abc import Iterator
from functools import cached_property, partial

from fastapi import APIRouter, Request, Response

from _pawl_agent import Delta, Event
from _pawl_core import ApiError, Interaction, Json, token_counts
from _pawl_core.http import SSE_DONE, EventStream, Write, json_response, read_body, sse, while_connected
from _pawl_gateway.api.chat_request import ClientRequest
from _pawl_gateway.api.fields import ignored_header
from _pawl_gateway.auth.middleware import key_of
from _pawl_gateway.inference.request import InferenceRequest
from _pawl_gateway.inference.service import InferenceService
from _pawl_gateway.inference.toolset import Toolset

CHAT_PATH = "/v1/chat/completions"


async def create_chat_completion(service: InferenceService, request: Request) -> Response:
    """Parses the body, has the service answer it, and sends the reply. A hang-up cancels `service.answer`."""
    body = await read_body(request, ClientRequest)
    inference = body.as_inference_request(request, service.config)
    if body.stream:
        stream = _CompletionStream(body)
        return EventStream(partial(stream.run, service, inference), stream.headers)
    completion = _Completion(body)
    await while_connected(request, service.answer(inference, completion))
    return json_response(completion.as_json(), headers=completion.headers)


def chat_routes(service: InferenceService) -> APIRouter:
    router = APIRouter()

    # `app.py` bypasses the router for this path. The route is here so that a wrong method or a stray slash is handled.
    @router.post(CHAT_PATH)
    async def completions(request: Request) -> Response:
        return await create_chat_completion(service, request)

    @router.get("/v1/models")
    async def models(request: Request) -> Response:
        """Lists no versions: front ends show this list, and there may be a new version every few minutes."""
        names = filter(key_of(request).covers, service.config.agents)
        return json_response({"object": "list", "data": list(map(_model_object, names))})

    @router.get("/v1/models/{name}")
    async def model(request: Request, name: str) -> Response:
        await service.resolve(name, key_of(request))
        return json_response(_model_object(name))

    return router


def _model_object(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "pawl"}


class _Completion:
    """The `ReplySink` for a reply that is not streamed."""

    def __init__(self, body: ClientRequest) -> None:
        self._body = body
        self._choices: list[Interaction] = []
        self._logprobs: list[list[Json]] = []
        self.headers = ignored_header(body.ignored)

    def begin_choice(self, interaction: Interaction, toolset: Toolset | None) -> None:
        self._choices.append(interaction)
        self._logprobs.append([])
        self.headers["x-pawl-version"] = interaction.version

    async def on_event(self, event: Event) -> None:
        if isinstance(event, Delta):
            self._logprobs[-1] += event.logprobs

    def as_json(self) -> Json:
        choices = [
            self._choice(at, self._logprobs[at], each.finish_reason) | {"message": {**each.reply, "refusal": None}}
            for at, each in enumerate(self._choices)
        ]
        return {**self._head("chat.completion"), "choices": choices, "usage": self._usage()}

    def _head(self, kind: str) -> Json:
        first = self._choices[0]
        return {"id": first.id, "object": kind, "created": int(first.created), "model": self._body.model}

    def _choice(self, index: int, logprobs: list[Json] | None, finish_reason: str | None) -> Json:
        shown = {"content": logprobs, "refusal": None} if self._body.logprobs and logprobs is not None else None
        choice = {"index": index, "logprobs": shown, "finish_reason": finish_reason}
        # Each choice is an interaction, and is rated by its own id.
        return choice | {"id": self._choices[index].id} if self._body.n > 1 else choice

    def _usage(self) -> Json:
        first, *others = self._choices
        prompt, completion = token_counts(first.steps)
        for other in others:
            completion += token_counts(other.steps[-1:])[1]
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class _CompletionStream(_Completion):
    """The `ReplySink` for a streamed reply. `write` blocks while the client is slow to read."""

    _opened_choices = 0
    # A later step's thought starts a new paragraph.
    _has_thought = False
    _before_thought = ""

    async def run(self, service: InferenceService, inference: InferenceRequest, write: Write) -> None:
        self._write = write
        try:
            await service.answer(inference, self)
        except ApiError as error:
            if not self._opened_choices:
                raise
            await write(sse(error.body()) + SSE_DONE)
        else:
            await write(b"".join(self._final_chunks()))
        finally:
            del self._write  # It refers back to this object, and a cycle would keep the connection in memory.

    async def on_event(self, event: Event) -> None:
        if (index := len(self._choices) - 1) == self._opened_choices:
            self._opened_choices += 1
            self._has_thought, self._before_thought = False, ""
            # LangChain drops a chunk's own id, and keeps this one.
            await self._write(self._chunk(index, {"role": "assistant", "content": "", "id": self._choices[index].id}))
        if isinstance(event, Delta):
            delta = {"content": text} if (text := event.separator + event.content) else {}
            if event.reasoning:
                delta["reasoning"] = self._before_thought + event.reasoning
                self._has_thought, self._before_thought = True, ""
            if delta or event.logprobs:
                await self._write(self._chunk(index, delta, event.logprobs or None))
        elif self._has_thought:
            self._before_thought = "\n\n"

    def _final_chunks(self) -> Iterator[bytes]:
        for index, choice in enumerate(self._choices):
            for number, call in enumerate(choice.reply.get("tool_calls", ())):
                yield self._chunk(index, {"tool_calls": [{"index": number, **call}]})
            yield self._chunk(index, {}, finish=choice.finish_reason)
        if self._body.stream_options.include_usage:
            yield sse({**self._chunk_head, "choices": [], "usage": self._usage()})
        yield SSE_DONE

    def _chunk(self, index: int, delta: Json, logprobs: list[Json] | None = None, finish: str | None = None) -> bytes:
        choice = self._choice(index, logprobs, finish)
        choice["delta"] = delta
        return sse({**self._chunk_head, "choices": [choice]})

    @cached_property
    def _chunk_head(self) -> Json:
        return self._head("chat.completion.chunk")
