"""OpenTelemetry spans in the GenAI conventions. They are made from the finished record, so no reply waits for them."""

from collections.abc import Mapping

import orjson
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from _pawl_agent import Turn
from _pawl_core import Interaction, Json, Step, ToolResult, text_of, transcript

_PROVIDER = {"gen_ai.provider.name": "pawl"}


class Tracer:
    def __init__(self, url: str, *, content: bool) -> None:
        resource = Resource.create({SERVICE_NAME: "pawl"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=3)))
        self._tracer = self._provider.get_tracer("pawl")
        self._content = content

    def close(self) -> None:
        self._provider.shutdown()

    def trace(self, interaction: Interaction, turn: Turn, headers: Mapping[str, str]) -> None:
        content = self._content and not interaction.opted_out
        attributes = _PROVIDER | {
            "gen_ai.agent.name": interaction.agent,
            "gen_ai.agent.version": interaction.version,
            "gen_ai.conversation.id": interaction.conversation,
            "gen_ai.response.id": interaction.id,
            "error.type": None if interaction.status == "completed" else interaction.status,
        }
        caller, times = TraceContextTextMapPropagator().extract(headers), (interaction.created, interaction.seconds)
        agent = self._span("invoke_agent", interaction.agent, SpanKind.INTERNAL, caller, *times, attributes)
        self._tools(interaction.approved, [], interaction.created, agent, content)
        for number, step in enumerate(turn.steps):
            if number in turn.timings:
                began, ended = turn.timings[number]
                attributes = _step_attributes(step, content)
                self._span("chat", step.base_model, SpanKind.CLIENT, agent, began, ended - began, attributes)
                self._tools(step.tool_results, step.tool_calls, ended, agent, content)

    def _tools(self, results: list[ToolResult], calls: list[Json], start: float, agent: Context, content: bool) -> None:
        """Lays the spans end to end from `start`, since tools run one after another."""
        arguments = {call["id"]: call["function"]["arguments"] for call in calls}
        for result in results:
            attributes: Json = {"gen_ai.tool.name": result.name, "gen_ai.tool.call.id": result.call_id}
            attributes["error.type"] = "tool_error" if result.failed else None
            if content:
                attributes["gen_ai.tool.call.arguments"] = arguments.get(result.call_id)
                attributes["gen_ai.tool.call.result"] = result.content
            self._span("execute_tool", result.name, SpanKind.INTERNAL, agent, start, result.seconds, attributes)
            start += result.seconds

    def _span(
        self, operation: str, name: str, kind: SpanKind, parent: Context, start: float, seconds: float, attributes: Json
    ) -> Context:
        given = {key: value for key, value in attributes.items() if value is not None}
        given["gen_ai.operation.name"] = operation
        span = self._tracer.start_span(f"{operation} {name}", parent, kind, given, start_time=int(start * 1e9))
        if "error.type" in given:
            span.set_status(StatusCode.ERROR)
        span.end(int((start + seconds) * 1e9))
        return set_span_in_context(span)


def _step_attributes(step: Step, content: bool) -> Json:
    attributes: Json = _PROVIDER | {
        "gen_ai.request.model": step.base_model,
        **{f"gen_ai.request.{name}": step.sampling.get(name) for name in ("temperature", "top_p", "max_tokens")},
        "gen_ai.response.finish_reasons": [step.finish_reason] if step.finish_reason else None,
        "gen_ai.usage.input_tokens": step.usage.get("prompt_tokens"),
        "gen_ai.usage.output_tokens": step.usage.get("completion_tokens"),
    }
    if content:
        reply = _message(transcript(step.content, step.tool_calls, [])[0]) | {"finish_reason": step.finish_reason}
        attributes["gen_ai.input.messages"] = orjson.dumps(list(map(_message, step.own_messages))).decode()
        attributes["gen_ai.output.messages"] = orjson.dumps([reply]).decode()
    return attributes


def _message(message: Json) -> Json:
    text = text_of(message)
    if message["role"] == "tool":
        parts = [{"type": "tool_call_response", "id": message["tool_call_id"], "response": text}]
    else:
        parts = [{"type": "text", "content": text}] if text else []
    parts += [{"type": "tool_call", "id": call["id"], **call["function"]} for call in message.get("tool_calls", ())]
    return {"role": message["role"], "parts": parts}
