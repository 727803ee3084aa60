"""Turns rated interactions into LoRA versions."""
