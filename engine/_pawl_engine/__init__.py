"""Model servers: a small embedded one, and the launcher of vLLM."""
