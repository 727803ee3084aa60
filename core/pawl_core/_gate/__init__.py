"""Decides which version serves. `docs/gate.md` gives the rules."""
