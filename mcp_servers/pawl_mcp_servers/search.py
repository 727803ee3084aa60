"""Full-text search over documents. Run it with `python -m pawl_mcp_servers.search FOLDER`."""

import re
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

import click
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from pawl_mcp_servers._serving import new_server, port_option, serve

__all__ = ["create_server", "read_folder"]

_MAX_HITS = 5
_MAX_WORDS = 32
_PAGE_CHARACTERS = 8000
_MAX_FILE_BYTES = 2**24
# Chinese, Japanese and Korean need not end a word at a space, so an invisible separator makes each letter a token.
_CJK_LETTER, _SEPARATOR = re.compile(r"[\u3041-\u30ff\u3400-\u9fff\uac00-\ud7a3]"), "\N{INVISIBLE SEPARATOR}"

_SEARCH = f"""
    select name, snippet(documents, 1, '', '', '…', 32) from documents where documents match ?
    order by rank limit {_MAX_HITS}
"""


def create_server(documents: Iterable[tuple[str, str]]) -> MCPServer:
    """`documents` are (name, text) pairs."""
    server, lock = new_server("search"), threading.Lock()
    index = sqlite3.connect("", check_same_thread=False)  # A temporary file, so a large folder need not fit in memory.
    with index:
        index.execute("create virtual table documents using fts5(name, text, tokenize = 'porter unicode61')")
        rows = {
            name: index.execute("insert into documents values (?, ?)", (name, _separated(text))).lastrowid
            for name, text in documents
        }

    @server.tool(structured_output=False)
    def search(query: str) -> str:
        """Find the documents that best match some words."""
        # Quoted, so that no word is taken for FTS5's own syntax.
        words = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", _separated(query))[:_MAX_WORDS])
        with lock:
            hits = index.execute(_SEARCH, [words]).fetchall() if words else []
        lines = (f"{name}: {' '.join(snippet.replace(_SEPARATOR, '').split())}" for name, snippet in hits)
        return "\n".join(lines) or "Nothing matches."

    @server.tool(structured_output=False)
    def read(name: str, page: int = 1) -> str:
        """Return a document, by the name that search gave."""
        if name not in rows:
            raise ToolError(f"There is no document named {name}.")
        with lock:
            (text,) = index.execute("select text from documents where rowid = ?", [rows[name]]).fetchone()
        text = text.replace(_SEPARATOR, "")
        starts = range(0, len(text) or 1, _PAGE_CHARACTERS)
        if not 1 <= page <= len(starts):
            raise ToolError(f"The pages of {name} are 1 to {len(starts)}.")
        footer = f"\n[page {page} of {len(starts)}]" if len(starts) > 1 else ""
        return f"{text[starts[page - 1] :][:_PAGE_CHARACTERS]}{footer}"

    return server


def _separated(text: str) -> str:
    return _CJK_LETTER.sub(rf"{_SEPARATOR}\g<0>{_SEPARATOR}", text)


def read_folder(folder: Path) -> Iterator[tuple[str, str]]:
    """Yields its UTF-8 files, bar hidden ones and links that lead out of it. Skips are reported on standard error."""
    root = folder.resolve()
    for path in sorted(root.rglob("*")):
        name = path.relative_to(root)
        if not path.is_file() or any(part.startswith(".") for part in name.parts):
            continue
        try:
            if not path.resolve().is_relative_to(root):
                raise ValueError("it links to a file outside the folder")
            if path.stat().st_size > _MAX_FILE_BYTES:
                raise ValueError(f"it is over {_MAX_FILE_BYTES // 2**20} MiB")
            yield name.as_posix(), path.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            cause = "it is not UTF-8 text" if isinstance(error, UnicodeDecodeError) else error
            click.echo(f"Skipped {name}: {cause}", err=True)


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@port_option
def _main(folder: Path, port: int | None) -> None:
    """Full-text search over a folder, as an MCP server. The folder is read once, at the start."""
    serve(create_server(read_folder(folder)), port)


if __name__ == "__main__":
    _main()
