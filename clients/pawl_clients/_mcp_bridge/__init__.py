"""The program behind `pawl mcp`. It is apart from `_apps` because the MCP SDK is slow to import."""

from pawl_clients._mcp_bridge.stdio import serve_stdio

__all__ = ["serve_stdio"]
