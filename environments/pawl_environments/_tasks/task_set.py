"""An environment as it is configured, with its tasks split for training and testing."""

from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import islice

import orjson

from _pawl_core import PawlError
from _pawl_core.config import McpServer
from pawl_environments._types import Environment, Task

MAX_TASKS = 100_000
_ONE_TEST_TASK_IN = 5


@dataclass(frozen=True, eq=False)
class TaskSet:
    name: str
    environment: Environment
    # The tasks of each split, by id.
    train: dict[str, Task]
    test: dict[str, Task]
    # Servers from `mcp.json`. Each episode connects to them anew, beside its world's own.
    servers: dict[str, McpServer] = field(default_factory=dict)


def make_task_set(name: str, environment: Environment, servers: dict[str, McpServer] | None = None) -> TaskSet:
    """Splits the tasks by a hash of their messages, so that no prompt is in both splits, whatever its `data`."""
    tasks = list(islice(environment.tasks(), MAX_TASKS + 1))
    if len(tasks) > MAX_TASKS:
        raise PawlError(f"it has more than {MAX_TASKS} tasks")
    if not all(isinstance(task, Task) and isinstance(task.prompt, str) for task in tasks):
        raise PawlError("tasks() should give Task objects, each with text as its prompt")
    hashes = [blake2b(orjson.dumps([list(task.history), task.prompt]), digest_size=8).hexdigest() for task in tasks]
    chosen = {digest: task.split for digest, task in zip(hashes, tasks, strict=True) if task.split}
    splits: dict[str, dict[str, Task]] = {"train": {}, "test": {}}
    for number, (digest, task) in enumerate(zip(hashes, tasks, strict=True)):
        split = chosen.get(digest) or ("train" if int(digest, 16) % _ONE_TEST_TASK_IN else "test")
        if task.split not in (None, split):
            raise PawlError(f"{task.prompt[:60]!r} is both a training and a test task")
        splits[split][f"{digest}-{number}" if digest in splits[split] else digest] = task
    return TaskSet(name, environment, splits["train"], splits["test"], servers or {})
