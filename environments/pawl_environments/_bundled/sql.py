"""Change one value in a shop's database. The user leaves the new value out until asked for it."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from random import Random

from pawl_environments._bundled.shop import COLOURS, ITEMS, Generated
from pawl_environments._types import Task, User, World
from pawl_mcp_servers.sql import create_server
from pawl_sandboxes import Sandboxes

_TABLE = "products (name text, price integer, stock integer)"
_REQUESTS = (
    "Please change the {column} of the {name}.",
    "The {column} of the {name} is wrong.",
    "Can you update the {column} for the {name}?",
    "We need a new {column} on the {name}.",
)


@dataclass(frozen=True)
class _Change:
    rows: list[tuple[str, int, int]]
    name: str
    column: str
    value: int

    @property
    def result(self) -> list[tuple[str, int, int]]:
        name, price, stock = next(row for row in self.rows if row[0] == self.name)
        changed = (name, self.value, stock) if self.column == "price" else (name, price, self.value)
        return sorted(changed if row[0] == name else row for row in self.rows)


class Sql(Generated):
    system = f"You keep a shop's database, with the table {_TABLE}. Ask the user for anything that is missing."
    max_steps = 6
    max_tokens = 200

    def draw(self, rng: Random) -> Task:
        names = rng.sample([f"{colour} {item}" for colour in COLOURS for item in ITEMS], 6)
        rows = [(name, rng.randrange(5, 100), rng.randrange(100)) for name in names]
        change = _Change(rows, rng.choice(names), rng.choice(["price", "stock"]), rng.randrange(100, 1000))
        return Task(rng.choice(_REQUESTS).format_map(vars(change)), change)

    @contextmanager
    def world(self, task: Task, sandboxes: Sandboxes) -> Iterator[World]:
        change: _Change = task.data
        unsaid = [f"Make it {change.value}."]
        user = User(
            script=lambda reply: unsaid.pop() if unsaid and "?" in reply else None,
            instructions=f"The {change.column} of the {change.name} should be {change.value}. Say so only if asked.",
        )
        with closing(sqlite3.connect(":memory:", check_same_thread=False)) as database:
            with database:
                database.execute("pragma max_page_count = 256")
                database.execute(f"create table {_TABLE}")
                database.executemany("insert into products values (?, ?, ?)", change.rows)
            yield World(
                servers=[create_server(database, writable=True)],
                verify=lambda _: database.execute("select * from products order by name").fetchall() == change.result,
                user=user,
            )
