"""Relays what a stdio MCP server writes to its standard error, without its keys."""

import asyncio
import logging
import os
from contextlib import AsyncExitStack
from functools import partial
from threading import Thread
from typing import TextIO

from _pawl_agent.tools.tool import sanitise

log = logging.getLogger(__name__)

_READ_CHARACTERS, _LOGGED_CHARACTERS = 65_536, 2_000
# A child of the server may keep the pipe open after the server has gone.
_DRAIN_SECONDS = 0.5


class ServerLog:
    def __init__(self, name: str, secrets: tuple[str, ...]) -> None:
        self._name = name
        self._secrets = secrets
        self.last_line = ""

    def open(self, stack: AsyncExitStack) -> TextIO:
        """Returns the file for the server's stderr. Once `stack` has closed, `last_line` is the last that it wrote."""
        reading, writing = os.pipe()
        relay = Thread(target=self._relay, args=[reading], name=f"stderr of {self._name}", daemon=True)
        relay.start()
        stack.push_async_callback(asyncio.to_thread, relay.join, _DRAIN_SECONDS)
        return stack.enter_context(os.fdopen(writing, "w"))

    def _relay(self, descriptor: int) -> None:
        with os.fdopen(descriptor, errors="replace") as pipe:
            begins_a_line = True
            for text in iter(partial(pipe.readline, _READ_CHARACTERS), ""):
                if begins_a_line and text.strip():
                    self.last_line = sanitise(text.rstrip(), self._secrets, _LOGGED_CHARACTERS)
                    log.info("MCP server %s wrote: %s", self._name, self.last_line)
                begins_a_line = text.endswith("\n")
