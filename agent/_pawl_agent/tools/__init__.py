"""Connections to MCP servers, and their tools as the model sees them."""
