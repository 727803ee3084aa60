"""Turns rated interactions into the samples that a run trains on."""
