"""`pawl mcp`."""

from pathlib import Path

import click

from pawl_cli._options import config_option, examples


@click.command(epilog=examples("mcp --url http://127.0.0.1:8400"))
@config_option
@click.option("--url", help="The gateway's. [default: from the config]")
def mcp(config_file: Path | None, url: str | None) -> None:
    """Offer a running gateway's agents to an MCP host, over stdio."""
    import asyncio

    from _pawl_core.config import load_config
    from pawl_clients._apps import serve_stdio

    asyncio.run(serve_stdio((url or load_config(config_file).url).rstrip("/").removesuffix("/mcp").removesuffix("/v1")))
