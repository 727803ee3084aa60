"""Sets up a process's log: lines for people, or one JSON object to a line."""

import logging
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Literal

import orjson

# The id of the interaction that the current task is serving.
logged_interaction: ContextVar[str | None] = ContextVar("logged_interaction", default=None)
# This logs a line for each interaction, but only in the JSON format.
requests_log = logging.getLogger("pawl_requests")

_PACKAGES = (
    "_pawl_agent",
    "_pawl_control",
    "_pawl_dataio",
    "_pawl_engine",
    "_pawl_gateway",
    "_pawl_learner",
    "pawl_cli",
)


class _JsonFormatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "process": self._process,
            "message": record.getMessage().encode(errors="backslashreplace").decode(),
            "interaction": logged_interaction.get(),
            "exception": record.exc_info and self.formatException(record.exc_info),
            **getattr(record, "fields", {}),
        }
        return orjson.dumps({name: value for name, value in line.items() if value is not None}).decode()


def start_logging(process: str, style: Literal["text", "json"]) -> None:
    handler, text = logging.StreamHandler(), logging.Formatter(f"%(asctime)s {process:<7} %(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonFormatter(process) if style == "json" else text)
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(style == "json")
    requests_log.setLevel(logging.INFO if style == "json" else logging.WARNING)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)
    # The MCP SDK logs whatever a server sent, and URLs with their secrets. Pawl reports each failure itself.
    logging.getLogger("mcp.client").setLevel(logging.CRITICAL)
