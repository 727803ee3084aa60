"""Reports each finished interaction to the metrics, the log and the traces. Only traces can hold users' words."""

import logging
from collections.abc import Mapping

from _pawl_agent import Turn
from _pawl_core import Interaction, PawlError, requests_log, token_counts
from _pawl_core.config import TelemetryConfig
from _pawl_gateway.telemetry.counters import Counters


class Telemetry:
    def __init__(self, config: TelemetryConfig) -> None:
        self.counters = Counters()
        self._tracer = None
        if config.traces_url:
            try:
                from _pawl_gateway.telemetry.traces import Tracer
            except ModuleNotFoundError as error:
                raise PawlError("telemetry.traces_url: install Pawl with its extra `traces`") from error
            self._tracer = Tracer(config.traces_url, content=config.trace_content)

    def report(self, interaction: Interaction, turn: Turn, trace_headers: Mapping[str, str]) -> None:
        # An extra choice shares its earlier steps with the first choice, which has reported them.
        steps = turn.steps[min(turn.timings, default=len(turn.steps)) :]
        tokens, results = token_counts(steps), list(interaction.approved)
        for step in steps:
            results += step.tool_results
        self.counters.count_interaction(interaction, tokens, results, turn.agent.tools)
        if requests_log.isEnabledFor(logging.INFO):
            fields = {name: getattr(interaction, name) for name in ("agent", "version", "key", "status", "seconds")}
            fields |= {"prompt_tokens": tokens[0], "completion_tokens": tokens[1], "tool_calls": len(results)}
            requests_log.info("interaction", extra={"fields": fields | {"interaction": interaction.id}})
        if self._tracer:
            self._tracer.trace(interaction, turn, trace_headers)

    def close(self) -> None:
        if self._tracer:
            self._tracer.close()
