"""A stand-in for SGLang 1.0.1, written from its source. An engine behind it, which speaks vLLM's API, does the work.

The files that it follows are in `sglang/srt`: `entrypoints/http_server.py`, `entrypoints/openai/serving_chat.py`,
`managers/tokenizer_manager.py`, `lora/lora_manager.py` and `utils/auth.py`.
"""

import json
from contextlib import asynccontextmanager

import httpx2
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

# SGLang ignores the fields that it does not know, such as `structured_outputs`.
_SHARED_FIELDS = {
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "response_format", "stream", "stream_options"),
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("max_tokens", "seed", "stop", "ignore_eos", "logprobs", "top_logprobs", "cache_salt", "chat_template_kwargs"),
}
_NO_ADMIN_KEY = "This endpoint requires admin API key, but this server was started without one (admin-api-key)."


class SglangStandIn:
    def __init__(self, url, model, key):
        self.model, self.key, self.admin_key = model, key, key
        self.requests = []
        self._engine = httpx2.AsyncClient(
            base_url=url, headers={"authorization": f"Bearer {key}"}, timeout=None, verify=False
        )

        @asynccontextmanager
        async def lifespan(_):
            async with self._engine:
                yield

        self.app = FastAPI(lifespan=lifespan)
        self.app.middleware("http")(self._authenticate)
        for path in ("/health", "/ready"):
            self.app.get(path)(lambda: Response())
        self.app.get("/v1/models")(self._models)
        self.app.post("/v1/chat/completions")(self._chat)
        self.app.post("/generate")(self._generate)
        self.app.post("/load_lora_adapter")(self._load)
        self.app.post("/unload_lora_adapter")(self._unload)

    async def _authenticate(self, request: Request, proceed):
        key = self.admin_key if request.url.path.endswith("_lora_adapter") else self.key
        if not key:
            return JSONResponse({"error": _NO_ADMIN_KEY}, 403)
        if request.url.path not in ("/health", "/ready") and request.headers.get("authorization") != f"Bearer {key}":
            return JSONResponse({"error": "Unauthorized"}, 401)
        return await proceed(request)

    async def _models(self):
        cards = (await self._engine.get("/v1/models")).json()["data"]
        return {"object": "list", "data": [{"parent": None, **card, "owned_by": "sglang"} for card in cards]}

    async def _load(self, body: dict):
        response = await self._engine.post("/v1/load_lora_adapter", json=body)
        if response.is_success:
            return {"success": True, "error_message": None}
        if "max_lora_rank" in (message := response.json()["error"]["message"]):
            message = "LoRA adapter is incompatible with the current LoRA memory pool configuration (`--max-lora-rank`)"
        elif response.status_code == 404:  # It takes a path that is no folder for a name on the Hub.
            message = f"Repo id must be in the form 'repo_name' or 'namespace/repo_name': '{body['lora_path']}'."
        return JSONResponse({"success": False, "error_message": message}, 400)

    async def _unload(self, body: dict):
        if (await self._engine.post("/v1/unload_lora_adapter", json=body)).is_success:
            return {"success": True, "error_message": None}
        return JSONResponse({"success": False, "error_message": "LoRA with that name does not exist."}, 400)

    async def _generate(self, body: dict):
        sampling = dict(body["sampling_params"])
        request = {"model": body.get("lora_path") or self.model, "prompt": body["input_ids"]}
        request |= {"max_tokens": sampling.pop("max_new_tokens"), **sampling}
        request |= {"logprobs": body["top_logprobs_num"], "return_tokens_as_token_ids": True}
        response = await self._engine.post("/v1/completions", json=request)
        if not response.is_success:
            return JSONResponse({"error": {"message": await self._cause(response, body)}}, 400)
        tops = [choice["logprobs"]["top_logprobs"][0] for choice in response.json()["choices"]]
        rows = [[(top[name], int(name.partition(":")[2]), None) for name in top] for top in tops]
        rows = [sorted(row, reverse=True)[: body["top_logprobs_num"]] for row in rows]
        return [{"meta_info": {"output_top_logprobs": [row]} if body.get("return_logprob") else {}} for row in rows]

    async def _chat(self, body: dict):
        self.requests.append(body)
        if body.get("stream") and body.get("return_token_ids"):
            return _error(400, "return_token_ids is not supported with streaming on /v1/chat/completions.")
        # Any other name, an adapter's too, is answered by the base model.
        adapter = body["model"].removeprefix(self.model).partition(":")[2] or body.get("lora_path")
        request = {name: body[name] for name in _SHARED_FIELDS & body.keys()}
        request |= {"model": adapter or self.model, "return_token_ids": True, "priority": -body.get("priority", -99)}
        sent = self._engine.build_request("POST", "/v1/chat/completions", json=request)
        response = await self._engine.send(sent, stream=True)
        if response.is_success and body.get("stream"):
            return StreamingResponse(self._stream(body, response))
        await response.aread()
        if not response.is_success:
            return _error(
                400 if response.status_code == 404 else response.status_code, await self._cause(response, body)
            )
        prompt, tokens = [], []
        return _without_ids(response.json(), prompt, tokens) | _extension(body, prompt, tokens)

    async def _stream(self, body, response):
        prompt, tokens, usage = [], [], []
        try:
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    chunk = _without_ids(json.loads(line.removeprefix("data: ")), prompt, tokens)
                    if chunk["choices"]:
                        yield f"data: {json.dumps(chunk | {'usage': None})}\n\n"
                    else:
                        usage.append(chunk)
        finally:
            await response.aclose()
        for chunk in [{"choices": [], "usage": None, **_extension(body, prompt, tokens)}, *usage]:
            yield f"data: {json.dumps(chunk)}\n\n"
        yield "data: [DONE]\n\n"

    async def _cause(self, response, body):
        if response.status_code != 404:
            return response.json()["error"]["message"]
        loaded = [card["id"] for card in (await self._models())["data"] if card["parent"]]
        return f"Got LoRA adapter that has never been loaded: {body.get('lora_path')}\nAll loaded adapters: {loaded}."


def _without_ids(chunk, prompt, tokens):
    prompt += chunk.pop("prompt_token_ids", ())
    for choice in chunk["choices"]:
        tokens += choice.pop("token_ids", ())
        message = choice.get("delta", choice.get("message"))
        message["reasoning_content"] = message.pop("reasoning", None)
    return chunk


def _extension(body, prompt, tokens):
    ids = {"input_ids": prompt, "output_ids": [tokens]}
    wanted = {name: value for name, value in ids.items() if body.get(f"return_{name}_in_sglext")}
    return {"sglext": wanted} if wanted else {}


def _error(status, message):
    error = {"object": "error", "message": message, "type": "BadRequest", "param": None, "code": status}
    return JSONResponse(error, status)
