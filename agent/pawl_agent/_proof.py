"""Proves that an engine really applies an adapter. A load can succeed and leave the base model answering."""

from contextlib import aclosing
from pathlib import Path

from pawl_agent._engine import EngineClient, EngineRefusalError
from pawl_core._errors import ApiError
from pawl_core._records import Json, Probe, Version, distance

# How far the engine may be from the trainer, as a share of how far the adapter is from the base model.
_TOLERANCE = 0.25


class UnservableError(ApiError):
    def __init__(self, version: Version, cause: str) -> None:
        super().__init__(502, f"The engine cannot serve {version.agent}@{version.name}: {cause}", code="unservable")


async def prove(engine: EngineClient, version: Version, path: Path) -> None:
    """Loads the adapter if need be, and checks it against its probe."""
    request = {
        "model": version.adapter,
        "messages": version.probe.messages,
        "max_tokens": 1,
        "temperature": 1.0,
        "logprobs": True,
        "top_logprobs": len(version.probe.logprobs),
        "return_token_ids": True,
    }
    try:
        if version.adapter not in {model["id"] for model in await engine.models()}:
            await engine.load_adapter(version.adapter, str(path))
        async with aclosing(engine.chat(request)) as replies:
            reply = await anext(replies)
    except EngineRefusalError as refusal:
        raise UnservableError(version, f"it answered {refusal.engine_status}: {refusal.cause}") from refusal
    if cause := _disagreement(version.probe, reply):
        raise UnservableError(version, cause)


def _disagreement(probe: Probe, reply: Json) -> str | None:
    if reply.get("prompt_token_ids") != probe.prompt_token_ids:
        return "it renders the probe as other tokens than the learner does; check its model and chat template"
    try:
        entries = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        # Sorted values, not tokens: two near ties may come in either order.
        served = sorted((entry["logprob"] for entry in entries), reverse=True)[: len(probe.logprobs)]
        error = distance(served, probe.logprobs)
    except (LookupError, TypeError, ValueError):
        return "it gave no top logprobs for the probe"
    allowed = _TOLERANCE * probe.effect
    if error <= allowed:
        return None
    if distance(served, probe.base_logprobs) <= allowed:
        return "it loaded the adapter, but answers as the base model does"
    return f"its logprobs on the probe are {error:.3g} from the learner's, where {allowed:.3g} is allowed"
