"""Helpers for asyncio: background tasks, and waits that can be ended."""

from _pawl_core.concurrency.tasks import in_background, repeat, together
from _pawl_core.concurrency.waits import GivenUpError, Waits
