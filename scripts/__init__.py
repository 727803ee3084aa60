"""Writes the parts of the docs that are made from the code or from a run."""
