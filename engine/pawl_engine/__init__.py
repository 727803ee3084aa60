"""A small model server that speaks vLLM's protocol."""
