"""The agent loop, its MCP tools and its engine."""
