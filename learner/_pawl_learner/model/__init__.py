"""The base model with its adapter, and how samples are packed for it."""
