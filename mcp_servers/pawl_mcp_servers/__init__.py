"""Bundled MCP servers, usable from any MCP host."""
