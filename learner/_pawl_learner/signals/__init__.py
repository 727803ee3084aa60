"""Finds feedback that nobody posted as a thumb, and weighs each rater."""
