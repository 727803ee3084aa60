"""Proves that an engine really applies an adapter. A load can succeed and leave the base model answering."""

from pathlib import PurePath

from _pawl_agent.engines.client import NEUTRAL_SAMPLING, EngineClient, EngineRefusalError
from _pawl_core import ApiError, Json, Probe, Version, logprob_distance

# How far the engine may be from the trainer, as a share of how far the adapter is from the base model.
_TOLERANCE = 0.25
# In nats. An engine whose base model is further than this from the learner's has other weights, not coarser ones.
_MAX_ROUNDING = 1.0


class UnservableError(ApiError):
    def __init__(self, engine: EngineClient, version: Version, cause: str) -> None:
        message = f"The engine at {engine.name} cannot serve {version.agent}@{version.name}: {cause}"
        super().__init__(502, message, code="unservable")


class _MismatchError(Exception):
    pass


async def prove(engine: EngineClient, version: Version, path: PurePath) -> None:
    """Loads the adapter if need be, and checks it against its probe."""
    probe = version.probe
    try:
        await _load(engine, version.adapter, path)
        served = await _probe_logprobs(engine, version.adapter, probe)
        if logprob_distance(served, probe.logprobs) <= _TOLERANCE * probe.effect:
            return
        cause = disagreement(probe, served, await _probe_logprobs(engine, version.base_model, probe))
    except (EngineRefusalError, _MismatchError) as error:
        cause = str(error)
    if cause:
        raise UnservableError(engine, version, cause)


def disagreement(probe: Probe, served: list[float], served_base: list[float]) -> str | None:
    """Returns why the engine fails the probe, if it does. It allows for the rounding error seen on the base model."""
    rounding = logprob_distance(served_base, probe.base_logprobs)
    if logprob_distance(served, served_base) <= _TOLERANCE * probe.effect:
        return "it loaded the adapter, but answers as the base model does"
    if rounding > _MAX_ROUNDING:
        return f"its base model's logprobs are {rounding:.3g} from the learner's; it must serve engine.model's weights"
    error, allowed = logprob_distance(served, probe.logprobs), _TOLERANCE * probe.effect + 2 * rounding
    if error > allowed:
        return f"its logprobs on the probe are {error:.3g} from the learner's, where {allowed:.3g} is allowed"
    return None


def load_failure(refusal: EngineRefusalError, path: PurePath) -> tuple[str, str]:
    """Returns the doctor's check that a failed load belongs to, and advice on what to change."""
    cause, status = refusal.cause, refusal.engine_status
    if "max_lora_rank" in cause:
        advice = "raise vLLM's --max-lora-rank and engine.max_lora_rank, or lower learner.rank"
        return "rank", f"{cause.rstrip('.')}; {advice}"
    if status == 404 and str(path) in cause:
        return "shared path", f"it cannot read {path}; share that folder with it, or set engine.adapter_dir"
    if status in (404, 405, 501) or "lora is not enabled" in cause.lower():
        advice = "start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True"
        return "adapter loading", f"it does not load adapters; {advice}"
    return "adapter loading", str(refusal)


async def _load(engine: EngineClient, adapter: str, path: PurePath) -> None:
    async def is_loaded() -> bool:
        return adapter in {model["id"] for model in await engine.models()}

    if await is_loaded():
        return
    try:
        await engine.load_adapter(adapter, str(path))
    except EngineRefusalError as refusal:
        if not await is_loaded():  # Another gateway may have been quicker.
            raise _MismatchError(load_failure(refusal, path)[1]) from refusal


async def _probe_logprobs(engine: EngineClient, model: str, probe: Probe) -> list[float]:
    # With sampling that changes nothing, processed logprobs are the same as raw ones.
    request: Json = NEUTRAL_SAMPLING | {
        "model": model,
        "messages": probe.messages,
        "max_tokens": 1,
        "logprobs": True,
        "top_logprobs": len(probe.logprobs),
        "return_token_ids": True,
    }
    reply = await engine.complete(request)
    if reply.get("prompt_token_ids") != probe.prompt_token_ids:
        raise _MismatchError("it renders the probe as other tokens than the learner; check its model and chat template")
    if len(served := top_logprobs(reply)) < len(probe.logprobs):
        raise _MismatchError("it gave no top logprobs for the probe, or too few; check vLLM's --max-logprobs")
    return served[: len(probe.logprobs)]


def top_logprobs(reply: Json) -> list[float]:
    """Returns the first token's top logprobs, sorted and without their tokens, since near ties come in either order."""
    try:
        entries = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        return sorted((entry["logprob"] for entry in entries), reverse=True)
    except (LookupError, TypeError):
        return []
