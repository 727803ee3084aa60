"""All that SGLang does otherwise than vLLM. It follows the source of SGLang 1.0.1, and has not met a real server."""

import re
from pathlib import PurePath
from typing import Any, Self

import orjson

from _pawl_agent.engines.vllm import VllmDialect, unreadable
from _pawl_core import ApiError, Json
from _pawl_core.config import ENGINE_KEY

# Clients' unknown fields reach the engine. These would choose another agent's adapter, reach into another request,
# or change the prompt or the sampling in a way that the log would not show.
_RESERVED_FIELD = re.compile(
    r"lora_path|input_ids|rid|extra_key|thinking|task|regex|ebnf|watermark|sampling_logprobs_mode"
    r"|(session|custom|bootstrap|return)_.*|.*_dp_rank|(separate|stream)_reasoning"
)
_UNKNOWN_ADAPTER = re.compile(
    r"adapter that has never been loaded|LoRA adapters are not loaded|was requested, but LoRA"
)


class SglangDialect(VllmDialect):
    # Its /health generates a token, and takes from 1 to 20 seconds.
    health_path = "/ready"
    load_path = "/load_lora_adapter"
    unload_path = "/unload_lora_adapter"
    # Its /v1/completions names the top tokens by their text only.
    top_logprobs_path = "/generate"

    def __init__(self, base_model: str) -> None:
        self._base_model = base_model

    @classmethod
    def detect(cls, models: list[Json]) -> Self | None:
        """Returns the dialect if this list of models is SGLang's."""
        bases = (model["id"] for model in models if model.get("owned_by") == "sglang" and not model.get("parent"))
        return next(map(cls, bases), None)

    def chat_request(self, body: Json) -> Json:
        request = dict(body)
        wants_ids = request.pop("return_token_ids", False)
        if reserved := next(filter(_RESERVED_FIELD.fullmatch, request), None):
            raise ApiError(400, f"Pawl does not pass the field {reserved[:64]} on to SGLang.", param=reserved[:64])
        if wants_ids:  # Unlike `return_token_ids`, these are allowed on a stream, whose ids then come at its end.
            request |= {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True}
        if structured := request.pop("structured_outputs", None):
            request |= _constraint(structured)
        return request | {"model": self._base_model} | self._routing(body["model"], body.get("priority", 0))

    def chat_reply(self, reply: bytes) -> bytes:
        if b'"sglext"' not in reply:
            return reply
        try:
            completion = orjson.loads(reply)
            ids = completion.pop("sglext") or {}
            choice = (completion["choices"] or [{"index": 0, "delta": {}}])[0]
            choice["token_ids"] = (ids.get("output_ids") or [None])[0]
        except (ValueError, LookupError, TypeError, AttributeError):
            return reply  # Its reader says what is wrong with it.
        return orjson.dumps(completion | {"prompt_token_ids": ids.get("input_ids"), "choices": [choice]})

    def error(self, status: int, body: bytes) -> tuple[int, bytes]:
        try:
            reply = orjson.loads(body)
        except orjson.JSONDecodeError:
            return status, body
        match reply:
            case (
                {"message": str(message)}
                | {"error_message": str(message)}
                | {"error": str(message) | {"message": str(message)}}
            ):
                if _UNKNOWN_ADAPTER.search(message):  # It goes on to list every agent's adapters.
                    status, message = 404, "The model or adapter does not exist."
                return status, orjson.dumps({"error": {"message": message, "param": reply.get("param")}})
        return status, body

    def top_logprobs_request(self, model: str, prompts: list[list[int]], count: int, sampling: Json) -> Json:
        request = {"input_ids": prompts, "sampling_params": sampling | {"max_new_tokens": 1}}
        return request | {"return_logprob": True, "top_logprobs_num": count} | self._routing(model, 0)

    def top_logprobs(self, reply: Any) -> list[dict[int, float]]:
        tops = (each["meta_info"]["output_top_logprobs"][0] for each in reply)
        return [{int(token): float(logprob) for logprob, token, _ in top} for top in tops]

    def load_failure(self, status: int, cause: str, path: PurePath) -> tuple[str, str]:
        if "--max-lora-rank" in cause:
            advice = "raise SGLang's --max-lora-rank or lower learner.rank, and give it --lora-target-modules all"
            return "rank", f"the adapter does not fit its pool; {advice}"
        if str(path) in cause:
            return unreadable(path)
        if status in (401, 403):
            return "adapter loading", f"it refuses to load adapters; give SGLang {ENGINE_KEY} as its --admin-api-key"
        if "lora is not enabled" in cause.lower():
            advice = "start SGLang with --enable-lora --max-lora-rank 16 --lora-target-modules all"
            return "adapter loading", f"it does not load adapters; {advice}"
        return "adapter loading", f"it answered {status}: {cause}"

    def _routing(self, model: str, priority: int) -> Json:
        """SGLang answers as the base model whatever `model` names, and runs the highest priority first."""
        return {"priority": -priority} | ({} if model == self._base_model else {"lora_path": model})


def _constraint(structured: Any) -> Json:
    """Returns SGLang's fields for vLLM's `structured_outputs`, which it would ignore."""
    match list(structured.items()) if isinstance(structured, dict) else None:
        case [("json", dict(schema))]:
            return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}
        case [("json_object", True)]:
            return {"response_format": {"type": "json_object"}}
        case [("regex", str(pattern))]:
            return {"regex": pattern}
        case [("choice", [_, *_] as options)] if all(isinstance(option, str) for option in options):
            return {"regex": "|".join(re.sub(r"[][\\.^$*+?{}|()]", r"\\\g<0>", option) for option in options)}
        case [("grammar", str(grammar))]:
            return {"ebnf": grammar}
    forms = "json (an object), json_object, regex, choice and grammar"
    raise ApiError(400, f"On SGLang, structured_outputs takes exactly one of {forms}.", param="structured_outputs")
