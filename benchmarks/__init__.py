"""Measurements. Run one with `python -m benchmarks.NAME`."""

import os

# Otherwise each of TRL's trainers reports its use to Hugging Face.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
