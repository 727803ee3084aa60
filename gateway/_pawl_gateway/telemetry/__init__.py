"""Counters and traces of what the gateway serves."""
