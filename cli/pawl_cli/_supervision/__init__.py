"""Starts, watches and stops Pawl's processes."""
