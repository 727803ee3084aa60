"""Helpers for asyncio: background tasks, and cheap timeouts."""

from _pawl_core.concurrency.tasks import in_background, repeat, together
from _pawl_core.concurrency.timeouts import AbortedError, Timeouts
