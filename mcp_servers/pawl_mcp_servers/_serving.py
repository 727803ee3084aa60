"""What the bundled servers' commands share."""

import click
from mcp.server import MCPServer

port_option = click.option(
    "--port", type=click.IntRange(1, 65535), help="Serve Streamable HTTP on this local port, not stdio."
)


def new_server(name: str) -> MCPServer:
    return MCPServer(name, log_level="WARNING")


def serve(server: MCPServer, port: int | None) -> None:
    if port:
        server.run("streamable-http", port=port)
    else:
        server.run()
