"""Where there are too many tools to show, the model searches for them (DeepAgent)."""

import re
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress

import orjson
from mcp.types import CallToolResult, TextContent

from _pawl_agent.tools.tool import Caller, ServerTool
from _pawl_core import Json, plain_words

SEARCH = "search_tools"
# The most tools in one search result, and in one prompt.
_MAX_FOUND, _MAX_SHOWN = 5, 16

_DESCRIPTION_CHARACTERS = 200
_MAX_WORDS = 64


def search_tool(tools: Mapping[str, ServerTool]) -> ServerTool:
    servers = ", ".join(dict.fromkeys(tool.server for tool in tools.values()))
    function = {
        "name": SEARCH,
        "description": f"Find tools for a task, among {len(tools)} from: {servers}. Those found can then be called.",
        "parameters": {
            "type": "object",
            "properties": {"query": {"type": "string", "description": "Keywords for what the tool should do."}},
            "required": ["query"],
        },
    }
    return ServerTool(_Index(tools), SEARCH, {"type": "function", "function": function}, "pawl", read_only=True)


def recently_used(messages: list[Json], tools: Mapping[str, ServerTool]) -> list[str]:
    """Returns the tools last found or called, in order of first mention, so that prompts keep a common prefix."""
    names = [name for name in _mentions(messages) if name in tools]
    latest = list(dict.fromkeys(reversed(names)))[:_MAX_SHOWN]
    return sorted(latest, key=names.index)


def _mentions(messages: list[Json]) -> Iterator[str]:
    searches = set()
    for message in messages:
        for call in message.get("tool_calls", ()):
            yield call["function"]["name"]
            if call["function"]["name"] == SEARCH:
                searches.add(call["id"])
        if message.get("tool_call_id") in searches:
            with suppress(orjson.JSONDecodeError, TypeError, KeyError):
                yield from [str(found["name"]) for found in orjson.loads(message["content"])]


class _Index:
    def __init__(self, tools: Mapping[str, ServerTool]) -> None:
        self._tools = tools

    async def call(self, tool: str, arguments: Json, caller: Caller) -> CallToolResult:
        found = [
            {"name": name, "description": self._function(name)["description"][:_DESCRIPTION_CHARACTERS]}
            for name in self._rank(_words(str(arguments.get("query", ""))).split()[:_MAX_WORDS])
        ]
        text = orjson.dumps(found).decode() if found else "No tool matches. Try other words."
        return CallToolResult(content=[TextContent(text=text)])

    def _function(self, name: str) -> Json:
        return {"description": "", "parameters": {}, **self._tools[name].definition["function"]}

    def _rank(self, words: list[str]) -> list[str]:
        """Returns the best matches by BM25 over word stems, with a tool's name counting most."""
        rows = []
        for name, tool in self._tools.items():
            function = self._function(name)
            rest = f"{tool.server} {function['description']} {function['parameters'].get('properties', '')}"
            rows.append((name, _words(name), _words(rest)))
        with closing(sqlite3.connect(":memory:")) as db:
            db.execute("create virtual table tools using fts5(name unindexed, title, rest, tokenize = 'porter')")
            db.executemany("insert into tools values (?, ?, ?)", rows)
            sql = "select name from tools where tools match ? order by bm25(tools, 0, 3, 1) limit ?"
            query = " OR ".join(f'"{word}"' for word in words) or '""'
            return [name for (name,) in db.execute(sql, [query, _MAX_FOUND])]


def _words(text: str) -> str:
    return " ".join(plain_words(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text)))
