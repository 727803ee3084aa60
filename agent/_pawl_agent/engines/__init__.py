"""Calls to model servers, and the adapters that each has loaded."""
