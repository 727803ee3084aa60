"""`pawl import` and `pawl export`. Nothing here needs the `learn` extra."""
