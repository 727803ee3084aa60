"""OpenAI's chat completions, plain and streamed, and the list of models."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field, TypeAdapter, ValidationError

from pawl_core._chat import ChatRequest
from pawl_core._config import Config
from pawl_core._errors import ApiError
from pawl_core._http import SSE_DONE, EventStream, json_response, read_body, sse, while_connected
from pawl_core._records import Interaction, Json
from pawl_gateway._retries import Attempt
from pawl_gateway._service import Ask, Service

_READ_HERE = {"model", "messages", "tools", "stream", "stream_options", "n", "logprobs", "user", "metadata", "store"}
_OWNED = {
    "return_token_ids",
    "return_tokens_as_token_ids",
    "prompt_logprobs",
    "include_reasoning",
    "priority",
    "cache_salt",
}
# These would change what the engine renders or runs, so that the log would no longer tell what happened.
_RECONFIGURING = {
    "add_generation_prompt",
    "add_special_tokens",
    "chat_template",
    "continue_final_message",
    "echo",
    "kv_transfer_params",
    "logits_processors",
    "mm_processor_kwargs",
    "request_id",
    "truncate_prompt_tokens",
    "use_beam_search",
    "vllm_xargs",
}
_IGNORED = _OWNED | _RECONFIGURING | {"functions", "function_call"}
_SWITCH = TypeAdapter(bool)


class ClientRequest(ChatRequest):
    user: str | None = None
    store: Any = True
    metadata: Json = Field(default_factory=dict)
    # Switches such as `enable_thinking`. Text here could replace the template, or parts of the prompt.
    chat_template_kwargs: dict[str, bool] = Field(default_factory=dict)

    def sampling(self) -> Json:
        """What the client set, and the engine is to get."""
        settings = self.model_dump(exclude_unset=True, exclude=_READ_HERE | _IGNORED | {"max_completion_tokens"})
        return settings | ({"max_tokens": self.token_limit} if self.token_limit else {})


def chat_routes(service: Service, config: Config) -> APIRouter:
    router = APIRouter(prefix="/v1")

    # Agents only: front ends show this list to their users, and there may be a new version every few minutes.
    cards = {name: {"id": name, "object": "model", "created": 0, "owned_by": "pawl"} for name in config.agents}

    @router.get("/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(cards.values())})

    @router.get("/models/{name}")
    async def model(name: str) -> Response:
        agent, _ = await service.resolve(name)
        return json_response(cards[agent.name] | {"id": name})

    @router.post("/chat/completions")
    async def complete(request: Request) -> Response:
        body = await read_body(request, ClientRequest)
        reply = _Reply(service, body, _ask(request, body))
        if not body.stream:
            return json_response(await while_connected(request, reply.whole()), headers=reply.headers)
        chunks = reply.chunks()
        # Until the first chunk, a failure can still be an HTTP error.
        first = await while_connected(request, anext(chunks))
        return EventStream(chunks, first, reply.headers)

    return router


def _ask(request: Request, body: ClientRequest) -> Ask:
    return Ask(
        model=body.model,
        key=request.state.key,
        user=body.user or None,
        messages=[message.plain() for message in body.messages],
        tools=body.plain_tools(),
        sampling=body.sampling(),
        metadata=body.metadata,
        stream=body.stream,
        attempt=Attempt.of(request.state.key, request.headers, body.model_dump(exclude_unset=True)),
        opts_out=_opts_out(request.headers.get("x-pawl-train", "true")) or body.store is False,
    )


def _opts_out(header: str) -> bool:
    try:
        return not _SWITCH.validate_python(header)
    except ValidationError:
        raise ApiError(400, "The header x-pawl-train should be true or false.") from None


class _Reply:
    def __init__(self, service: Service, request: ClientRequest, ask: Ask) -> None:
        self._request = request
        self._events = service.answer(ask)
        self.headers: dict[str, str] = {}
        if ignored := _IGNORED & request.model_fields_set:
            self.headers["x-pawl-ignored"] = ", ".join(sorted(ignored))

    async def whole(self) -> Json:
        async with aclosing(self._events):
            events = [event async for event in self._events]
        interaction = events[0][0]
        choice = {
            "index": 0,
            "message": {**interaction.reply, "refusal": None},
            "finish_reason": interaction.finish_reason,
            "logprobs": self._logprobs([entry for _, delta in events for entry in delta.logprobs]),
        }
        return {**self._head(interaction, "chat.completion"), "choices": [choice], "usage": _usage(interaction)}

    async def chunks(self) -> AsyncGenerator[bytes]:
        async with aclosing(self._events):
            interaction, delta = await anext(self._events)
            head = self._head(interaction, "chat.completion.chunk")

            def chunk(fields: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> bytes:
                choice = {"index": 0, "delta": fields, "logprobs": logprobs, "finish_reason": finish_reason}
                return sse({**head, "choices": [choice]})

            yield chunk({"role": "assistant", "content": ""})
            try:
                while True:
                    fields = {"content": delta.content, "reasoning": delta.reasoning}
                    logprobs = self._logprobs(delta.logprobs) if delta.logprobs else None
                    if delta.content or delta.reasoning or logprobs:
                        yield chunk({name: text for name, text in fields.items() if text}, logprobs)
                    if (event := await anext(self._events, None)) is None:
                        break
                    delta = event[1]
            except ApiError as error:
                yield sse(error.body()) + SSE_DONE
                return

        for index, call in enumerate(interaction.reply.get("tool_calls", ())):
            yield chunk({"tool_calls": [{"index": index, **call}]})
        yield chunk({}, finish_reason=interaction.finish_reason)
        if self._request.stream_options.include_usage:
            yield sse({**head, "choices": [], "usage": _usage(interaction)})
        yield SSE_DONE

    def _head(self, interaction: Interaction, kind: str) -> Json:
        self.headers["x-pawl-version"] = interaction.version
        return {"id": interaction.id, "object": kind, "created": int(interaction.created), "model": self._request.model}

    def _logprobs(self, entries: list[Json]) -> Json | None:
        return {"content": entries, "refusal": None} if self._request.logprobs else None


def _usage(interaction: Interaction) -> Json:
    prompt, completion = (
        sum(step.usage.get(count, 0) for step in interaction.steps) for count in ("prompt_tokens", "completion_tokens")
    )
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
