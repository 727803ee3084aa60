"""A help desk that takes tickets. Run it with `python -m pawl_mcp_servers.helpdesk`."""

from collections.abc import Sequence
from typing import Literal

import click
from mcp.server import MCPServer

__all__ = ["DESKS", "TOOL", "create_server"]

DESKS = ("cards", "payments", "fraud", "accounts")
TOOL = "route_ticket"


def create_server(desks: Sequence[str] = DESKS, tool: str = TOOL) -> MCPServer:
    server = MCPServer("helpdesk", log_level="WARNING")

    def route(desk: str) -> str:
        return f"Sent to the {desk} desk."

    # The SDK reads the schema from the annotation, and the desks are known only now.
    route.__annotations__["desk"] = Literal[tuple(desks)]
    route.__name__ = tool
    server.add_tool(route, description="Send the ticket to a desk.", structured_output=False)
    return server


@click.command()
@click.option("--desks", default=",".join(DESKS), show_default=True, help="Desk names, separated by commas.")
@click.option("--tool", default=TOOL, show_default=True, help="The tool's name.")
@click.option("--port", type=click.IntRange(1, 65535), help="Serve Streamable HTTP on this local port, not stdio.")
def _main(desks: str, tool: str, port: int | None) -> None:
    """A help desk that takes tickets, as an MCP server."""
    server = create_server([desk.strip() for desk in desks.split(",")], tool)
    if port:
        server.run("streamable-http", port=port)
    else:
        server.run()


if __name__ == "__main__":
    _main()
