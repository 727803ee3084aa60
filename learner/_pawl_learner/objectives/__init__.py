"""The losses. Each is a class that fits `types.Objective`, and `choose.py` says which one feedback gets."""
