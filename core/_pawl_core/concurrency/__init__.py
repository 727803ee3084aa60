"""Helpers for asyncio: background tasks, and cheap timeouts."""

from _pawl_core.concurrency.tasks import gather_or_cancel, in_background, repeat
from _pawl_core.concurrency.timeouts import AbortedError, Timeouts
