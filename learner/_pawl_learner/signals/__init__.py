"""Finds feedback that nobody posted as a thumb, and decides whom to believe."""
