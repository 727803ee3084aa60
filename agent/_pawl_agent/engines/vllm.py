"""vLLM's HTTP API, which the embedded engine speaks too. Another server's dialect overrides what it does otherwise."""

from pathlib import PurePath
from typing import Any

from _pawl_core import Json


class VllmDialect:
    """The rest of Pawl writes vLLM's requests, and reads its replies and errors. A dialect translates both ways."""

    health_path = "/health"
    load_path = "/v1/load_lora_adapter"
    unload_path = "/v1/unload_lora_adapter"
    top_logprobs_path = "/v1/completions"

    def chat_request(self, body: Json) -> Json:
        return body

    def chat_reply(self, reply: bytes) -> bytes:
        """Takes a whole completion, or one chunk of a stream."""
        return reply

    def error(self, status: int, body: bytes) -> tuple[int, bytes]:
        return status, body

    def top_logprobs_request(self, model: str, prompts: list[list[int]], count: int, sampling: Json) -> Json:
        request = {"model": model, "prompt": prompts, "max_tokens": 1}
        return sampling | request | {"logprobs": count, "return_tokens_as_token_ids": True}

    def top_logprobs(self, reply: Any) -> list[dict[int, float]]:
        choices = sorted(reply["choices"], key=lambda choice: choice["index"])
        tops = (choice["logprobs"]["top_logprobs"][0] for choice in choices)
        return [{int(token.removeprefix("token_id:")): float(top[token]) for token in top} for top in tops]

    def load_failure(self, status: int, cause: str, path: PurePath) -> tuple[str, str]:
        if "max_lora_rank" in cause:
            advice = "raise vLLM's --max-lora-rank and engine.max_lora_rank, or lower learner.rank"
            return "rank", f"{cause.rstrip('.')}; {advice}"
        if status == 404 and str(path) in cause:
            return unreadable(path)
        if status in (404, 405, 501) or "lora is not enabled" in cause.lower():
            advice = "start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True"
            return "adapter loading", f"it does not load adapters; {advice}"
        return "adapter loading", f"it answered {status}: {cause}"


def unreadable(path: PurePath) -> tuple[str, str]:
    return "shared path", f"it cannot read {path}; share that folder with it, or set engine.adapter_dir"
