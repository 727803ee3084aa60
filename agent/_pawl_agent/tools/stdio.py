"""An MCP transport to a child process. The SDK's own would buffer a line of any length."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TextIO

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream, ObjectReceiveStream, ObjectSendStream, Process
from anyio.streams.buffered import BufferedByteReceiveStream
from mcp.client.stdio import get_default_environment
from mcp.os.posix.utilities import terminate_posix_process_tree
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from _pawl_core.concurrency import in_background
from _pawl_core.config import McpServer

# How long a server has to exit once its input is closed, and again after SIGTERM.
_EXIT_SECONDS = 2
_CLOSED = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


@asynccontextmanager
async def stdio_transport(
    server: McpServer, stderr: TextIO, max_line_bytes: int
) -> AsyncIterator[tuple[ObjectReceiveStream[SessionMessage], ObjectSendStream[SessionMessage]]]:
    """Starts the server, and yields the streams from it and to it. A line over the limit ends the connection."""
    command, environment = [server.command or "", *server.args], get_default_environment() | server.env
    process = await anyio.open_process(command, env=environment, cwd=server.cwd, stderr=stderr, start_new_session=True)
    assert process.stdin
    assert process.stdout
    inbox, from_server = anyio.create_memory_object_stream[SessionMessage]()
    to_server, outbox = anyio.create_memory_object_stream[SessionMessage]()
    try:
        with inbox, from_server, to_server, outbox:
            async with in_background(
                [_read(process.stdout, inbox, max_line_bytes), _write(outbox, process.stdin, inbox)]
            ):
                yield from_server, to_server
    finally:
        with anyio.CancelScope(shield=True):
            await _stop(process, process.stdin, process.stdout)


async def _read(stdout: ByteReceiveStream, inbox: ObjectSendStream[SessionMessage], max_line_bytes: int) -> None:
    lines = BufferedByteReceiveStream(stdout)
    async with inbox:
        with suppress(anyio.IncompleteRead, anyio.DelimiterNotFound, *_CLOSED):
            while True:
                if message := _parse(await lines.receive_until(b"\n", max_line_bytes)):
                    await inbox.send(message)
                await anyio.lowlevel.checkpoint()  # A burst of short lines must not hold up the event loop.


def _parse(line: bytes) -> SessionMessage | None:
    """Returns None for a line that is no message, such as a banner. Invalid Unicode is replaced."""
    with suppress(ValueError, RecursionError):
        text = json.dumps(json.loads(line.decode(errors="replace")), ensure_ascii=False).encode(errors="replace")
        return SessionMessage(jsonrpc_message_adapter.validate_json(text, by_name=False))
    return None


async def _write(
    outbox: ObjectReceiveStream[SessionMessage], stdin: ByteSendStream, inbox: ObjectSendStream[SessionMessage]
) -> None:
    """Closes `inbox` too when it ends, so that no call waits for the answer to a request that was never sent."""
    async with outbox, inbox:
        with suppress(*_CLOSED):
            async for item in outbox:
                await stdin.send(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")


async def _stop(process: Process, stdin: ByteSendStream, stdout: ByteReceiveStream) -> None:
    """Closes the server's input, waits for it to exit, and otherwise signals its process group."""
    with anyio.move_on_after(_EXIT_SECONDS) as waiting, suppress(*_CLOSED):
        await stdin.aclose()
        async for _ in stdout:  # A server cannot exit while it is blocked on a full pipe.
            pass
        await process.wait()
    if waiting.cancelled_caught or process.returncode is None:
        await terminate_posix_process_tree(process, _EXIT_SECONDS)
    await process.aclose()
