"""Erasure, and the records that outlive it."""
