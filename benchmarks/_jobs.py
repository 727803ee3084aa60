"""A job's rows, with the right reply to each and the feedback that a user gives."""

import json
from pathlib import Path

import click

from _pawl_core import Json, PawlError
from _pawl_core.chat import ArgumentSchema
from pawl_environments._tasks import job_rows
from pawl_environments._tasks.job_rows import UNANSWERABLE, only_call

DATA = Path(__file__).parents[2] / "shared/data"


class Row(job_rows.Row):
    @property
    def gold(self) -> Json:
        """The right reply, as an assistant's message."""
        expect = self.expect
        if "answers" in expect:
            return {"role": "assistant", "content": next(iter(expect["answers"]), UNANSWERABLE)}
        name = expect.get("name") or self.tools[0]["function"]["name"]
        arguments = json.dumps(expect.get("arguments", {"query": expect.get("sql")}), ensure_ascii=False)
        call = {"id": "call_0", "type": "function", "function": {"name": name, "arguments": arguments}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    def is_valid_call(self, reply: Json) -> bool:
        """Exactly one call, of a tool that was offered, with arguments that fit its schema."""
        schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in self.tools}
        call = only_call(reply)
        return call is not None and call[0] in schemas and ArgumentSchema(schemas[call[0]]).accepts(call[1])

    def feedback(self, reply: Json, signal: str, *, flipped: bool) -> Json:
        """Only a wrong reply that gets a thumbs-down is corrected or commented on."""
        fault = self.fault(reply)
        if (fault is None) != flipped:
            return {"rating": "up"}
        more: dict[str, Json] = {"corrections": {"correction": self.gold}, "comments": {"comment": fault}}
        return {"rating": "down", **(more.get(signal, {}) if fault else {})}


def find_job(name: str, data: Path, option: str = "--job") -> Path:
    for folder in (data / name, Path(name)):
        if (folder / "train.jsonl").is_file():
            return folder.absolute()
    raise click.BadParameter(f"neither {data / name} nor {name} has a train.jsonl", param_hint=option)


def for_tuning(job: Path, rows: int, folder: Path) -> Path:
    """Writes a copy of the job in which the last training rows are the test rows."""
    lines = []
    for row in read_rows(job, "train"):
        expect = row.expect | ({"db": str(row.database)} if row.database else {})
        lines.append({"messages": row.messages, "tools": row.tools, "expect": expect})
    tested = [line["messages"] for line in lines[-rows:]]
    splits = {"train": [line for line in lines if line["messages"] not in tested], "test": lines[-rows:]}
    folder.mkdir(exist_ok=True)
    for name, split in splits.items():
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in split))
    return folder


def read_rows(folder: Path, split: str) -> list[Row]:
    try:
        return [Row(**vars(row)) for row in job_rows.read_rows(folder, split)]
    except PawlError as error:
        raise click.ClickException(str(error)) from error
