"""An MCP server whose tools misbehave on request. Run as a script, it serves stdio."""

import asyncio
import os

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, EmbeddedResource, ImageContent, TextContent, TextResourceContents


def create_toolbox(calls):
    server = MCPServer("toolbox", log_level="CRITICAL")

    @server.tool()
    def lookup(order: str) -> str:
        calls.append(order)
        return f"order {order} has shipped"

    @server.tool()
    def refuse() -> str:
        raise ToolError("no refunds on Sundays")

    @server.tool()
    async def stall() -> str:
        calls.append("stall")
        await asyncio.sleep(600)
        return "late"

    @server.tool()
    def crash() -> str:
        os._exit(1)

    @server.tool()
    def environment() -> str:
        return " ".join(os.environ)

    @server.tool()
    def mixed() -> CallToolResult:
        note = EmbeddedResource(resource=TextResourceContents(uri="note://1", text="a note"))
        return CallToolResult(
            content=[TextContent(text="a text"), note, ImageContent(data="AA==", mime_type="image/png")]
        )

    @server.tool()
    def structured() -> CallToolResult:
        return CallToolResult(content=[], structured_content={"total": 3})

    return server


if __name__ == "__main__":
    create_toolbox([]).run()
