"""vLLM's /v1/completions, as far as a probe needs it: the next token's top logprobs, after prompts of token ids."""

import secrets
import time
from contextlib import aclosing

from _pawl_core import ApiError, Json
from _pawl_core.concurrency import gather_or_cancel
from _pawl_engine.embedded.engine import Engine
from _pawl_engine.embedded.lora import Adapter
from _pawl_engine.embedded.protocol import CompletionRequest, EngineRequest


async def complete(engine: Engine, request: CompletionRequest, adapter: Adapter | None) -> Json:
    if (longest := max(map(len, request.prompt))) >= engine.context_tokens:
        message = f"This model's maximum context length is {engine.context_tokens} tokens, but a prompt has {longest}."
        raise ApiError(400, message, code="context_length_exceeded", param="prompt")
    sampling = request.sampling()
    choices = await gather_or_cancel(
        _choice(engine, sampling, adapter, index, prompt) for index, prompt in enumerate(request.prompt)
    )
    read, written = sum(map(len, request.prompt)), len(request.prompt)
    return {
        "id": f"cmpl-{secrets.token_hex(16)}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": sorted(choices, key=lambda choice: choice["index"]),
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


async def _choice(
    engine: Engine, sampling: EngineRequest, adapter: Adapter | None, index: int, prompt: list[int]
) -> Json:
    async with aclosing(engine.generate(await engine.prepare(sampling, adapter, list(prompt)))) as outputs:
        output = await anext(outputs)
    token = output.token
    top = {f"token_id:{each}": logprob for each, logprob in [(token.id, token.logprob), *token.top]}
    name = f"token_id:{token.id}"
    logprobs = {"tokens": [name], "token_logprobs": [top[name]], "top_logprobs": [top], "text_offset": [0]}
    return {"index": index, "text": output.text, "logprobs": logprobs, "finish_reason": output.finish_reason}
