"""The offline gate, which compares a candidate with the live version."""
