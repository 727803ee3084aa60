"""Helpers for running asyncio tasks."""

from _pawl_core.concurrency.tasks import in_background, repeat, together
