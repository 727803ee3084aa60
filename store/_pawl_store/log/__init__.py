"""Interactions and their steps, token for token."""
