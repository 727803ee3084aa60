"""Versions, the runs that made them, and what was decided about each."""
