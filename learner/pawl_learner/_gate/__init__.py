"""The offline gate: a candidate against the live version, on what it was not trained on."""
