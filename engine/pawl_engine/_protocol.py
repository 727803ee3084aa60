"""The requests that the engine takes: vLLM's, as far as it implements them."""

from typing import Annotated

from pydantic import BaseModel, Field, field_validator

from pawl_core._chat import ChatRequest
from pawl_core._records import Json


class EngineRequest(ChatRequest):
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)
    ignore_eos: bool = False
    parallel_tool_calls: bool = True
    return_token_ids: bool = False
    # Lower goes first.
    priority: int = 0
    cache_salt: str | None = None
    response_format: Json | None = None
    structured_outputs: Json | None = None

    @field_validator("response_format", "structured_outputs")
    @classmethod
    def _needs_no_grammar(cls, wanted: Json) -> Json:
        if wanted != {"type": "text"}:
            raise ValueError("the embedded engine cannot constrain its output; vLLM can")
        return wanted


class UnloadAdapter(BaseModel):
    lora_name: str = Field(min_length=1)


class LoadAdapter(UnloadAdapter):
    lora_path: str = Field(min_length=1)
