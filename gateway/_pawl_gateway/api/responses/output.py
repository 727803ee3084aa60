"""Builds a response's output items from the agent's events, with the stream events that tell of each change."""

from collections.abc import Iterator

from _pawl_agent import Delta, Event, ToolFinished, ToolStarted
from _pawl_core import Interaction, Json, ResponseItems
from _pawl_gateway.api.responses.envelope import INCOMPLETE
from _pawl_gateway.api.responses.items import output_id, output_text, tool_error
from _pawl_gateway.inference.approvals import PendingApproval, call_id_in
from _pawl_gateway.inference.toolset import Toolset


class OutputBuilder:
    """Events are taken from `pending` as they are made, and hold nothing that changes later."""

    def __init__(self, settings: Json, given: list[Json], *, logprobs: bool) -> None:
        self._settings, self._given, self._wants_logprobs = settings, given, logprobs
        self._response_id = ""
        self._listed: dict[str, list[Json]] = {}
        self._items: list[Json] = []
        # The item being written, and the pieces of its text.
        self._open: Json | None = None
        self._text: list[str] = []
        self._logprobs: list[Json] = []
        self.pending: list[Json] = []

    def add(self, interaction: Interaction, event: Event | Toolset) -> None:
        self._response_id = interaction.id
        match event:
            case Toolset():
                self._list(event)
            case Delta():
                self._write(event)
            case ToolStarted():
                self._call(event)
            case ToolFinished(result):
                outcome = {"error": tool_error(result.content)} if result.failed else {"output": result.content}
                status = "failed" if result.failed else "completed"
                self._tell(f"mcp_call.{status}")
                self._done(outcome | {"status": status})

    def finish(self, interaction: Interaction) -> ResponseItems:
        self._response_id = interaction.id
        is_whole = interaction.status == "completed" and interaction.finish_reason not in INCOMPLETE
        self._close(status := "completed" if is_whole else "incomplete")
        for call in interaction.reply.get("tool_calls", ()) if interaction.status == "completed" else ():
            self._hand_back(call, status)
        if is_whole and not (interaction.reply["content"] or interaction.reply.get("tool_calls")):
            self._begin_text("message")
            self._close(status)
        return ResponseItems(self._settings | {"listed": self._listed}, self._given, self._items, interaction.user)

    def _list(self, toolset: Toolset) -> None:
        """As at OpenAI, a server's tools are listed once in a conversation."""
        known = {i["server_label"] for i in self._given if i["type"] == "mcp_list_tools" and not i.get("error")}
        self._listed = {server: [] for server in toolset.servers}
        for tool in toolset.tools.values():
            function, hints = tool.definition["function"], {"read_only": tool.read_only}
            entry = {"name": tool.name_on_server, "description": function["description"], "annotations": hints}
            self._listed.setdefault(tool.server, []).append(entry | {"input_schema": function["parameters"]})
        for server, error in toolset.servers.items():
            if server not in known:
                self._begin("mcpl", {"type": "mcp_list_tools", "server_label": server, "tools": []})
                self._tell("mcp_list_tools.in_progress")
                self._tell("mcp_list_tools.failed" if error else "mcp_list_tools.completed")
                # The cause may name the operator's paths, and is for the admin routes.
                self._done({"tools": self._listed[server], "error": error and "The server is not connected."})
                # Stored with the settings, which many responses share.
                self._items[-1] = self._items[-1] | {"tools": []}

    def _write(self, delta: Delta) -> None:
        if delta.reasoning:
            if not self._is_open("reasoning"):
                self._begin_text("reasoning")
            self._text.append(delta.reasoning)
            self._tell("reasoning_text.delta", content_index=0, delta=delta.reasoning)
        if delta.content:
            if delta.gap or not self._is_open("message"):
                self._begin_text("message")
            logprobs = [_logprob(entry) for entry in delta.logprobs] if self._wants_logprobs else []
            self._text.append(delta.content)
            self._logprobs += logprobs
            self._tell("output_text.delta", content_index=0, delta=delta.content, logprobs=logprobs)

    def _call(self, event: ToolStarted) -> None:
        call, tool = event.call, event.tool
        approved = (i["approval_request_id"] for i in reversed(self._given) if i["type"] == "mcp_approval_response")
        item = {
            "type": "mcp_call",
            "server_label": tool.server if tool else "pawl",
            "name": tool.name_on_server if tool else call["function"]["name"],
            "arguments": "",
            "output": None,
            "error": None,
            "status": "in_progress",
            "approval_request_id": next((each for each in approved if call_id_in(each) == call["id"]), None),
        }
        self._begin("mcp", item)
        self._tell("mcp_call.in_progress")
        self._give_arguments("mcp_call_arguments", call["function"]["arguments"])

    def _hand_back(self, call: Json, status: str) -> None:
        if request := PendingApproval.of(call):
            self._begin("mcpr", {"type": "mcp_approval_request", "id": request.id, **request.wanted.model_dump()})
            self._done({})
            return
        name = call["function"]["name"]
        item = {"type": "function_call", "call_id": call["id"], "name": name, "arguments": "", "status": "in_progress"}
        self._begin("fc", item)
        self._give_arguments("function_call_arguments", call["function"]["arguments"], name=name)
        self._done({"status": status})

    def _give_arguments(self, kind: str, arguments: str, **fields: str) -> None:
        self._tell(f"{kind}.delta", delta=arguments)
        self._tell(f"{kind}.done", arguments=arguments, **fields)
        self._open = {**(self._open or {}), "arguments": arguments}

    def _is_open(self, kind: str) -> bool:
        return self._open is not None and self._open["type"] == kind

    def _begin_text(self, kind: str) -> None:
        if kind == "reasoning":
            self._begin("rs", {"type": kind, "summary": [], "content": [], "status": "in_progress"})
            self._tell("content_part.added", content_index=0, part={"type": "reasoning_text", "text": ""})
        else:
            self._begin("msg", {"type": kind, "role": "assistant", "content": [], "status": "in_progress"})
            self._tell("content_part.added", content_index=0, part=output_text(""))

    def _begin(self, prefix: str, item: Json) -> None:
        self._close("completed")
        self._open = {"id": output_id(prefix, self._response_id, len(self._items)), **item}
        self.pending.append(_about_item("added", len(self._items), self._open))

    def _close(self, status: str) -> None:
        text, logprobs, self._text, self._logprobs = "".join(self._text), self._logprobs, [], []
        if self._is_open("message"):
            part = output_text(text) | {"logprobs": logprobs}
            self._tell("output_text.done", content_index=0, text=text, logprobs=logprobs)
        elif self._is_open("reasoning"):
            part = {"type": "reasoning_text", "text": text}
            self._tell("reasoning_text.done", content_index=0, text=text)
        else:
            if self._open:
                self._done({"status": "incomplete"})
            return
        self._tell("content_part.done", content_index=0, part=part)
        self._done({"content": [part], "status": status})

    def _done(self, fields: Json) -> None:
        item, self._open = {**(self._open or {}), **fields}, None
        self.pending.append(_about_item("done", len(self._items), item))
        self._items.append(item)

    def _tell(self, kind: str, **fields: object) -> None:
        assert self._open
        place = {"item_id": self._open["id"], "output_index": len(self._items)}
        self.pending.append({"type": f"response.{kind}", **place, **fields})


def replayed(output: list[Json]) -> Iterator[Json]:
    for index, item in enumerate(output):
        yield from (_about_item(change, index, item) for change in ("added", "done"))


def _about_item(change: str, index: int, item: Json) -> Json:
    return {"type": f"response.output_item.{change}", "output_index": index, "item": item}


def _logprob(entry: Json) -> Json:
    def plain(token: Json) -> Json:
        return {"token": token["token"], "logprob": token["logprob"], "bytes": token.get("bytes") or []}

    return plain(entry) | {"top_logprobs": [plain(each) for each in entry.get("top_logprobs") or ()]}
