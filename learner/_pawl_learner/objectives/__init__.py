"""The losses. Each is a class that fits `types.Objective`."""
