"""Gradient steps: their size, the processes that share them, and checkpoints."""
