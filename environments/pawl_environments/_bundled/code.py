"""Work out a figure from a file in the sandbox. The figure itself never enters the sandbox."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random

from pawl_environments._bundled.shop import ITEMS, Generated
from pawl_environments._types import Episode, Task, World
from pawl_mcp_servers.code import create_server
from pawl_sandboxes import SandboxError, Sandboxes


@dataclass(frozen=True)
class _Sum:
    file: str
    numbers: list[int]
    answer: int


class Code(Generated):
    system = "Use the tools to work out the answer. End your reply with the number."
    max_steps = 5

    def draw(self, rng: Random) -> Task:
        file, bar = f"{rng.choice(ITEMS)}-{rng.randrange(100)}.txt", rng.randrange(300, 700)
        numbers = [rng.randrange(1000) for _ in range(200)]
        figures = {
            "all the numbers": numbers,
            f"the numbers over {bar}": [number for number in numbers if number > bar],
            "the even numbers": [number for number in numbers if number % 2 == 0],
            "the three largest numbers": sorted(numbers)[-3:],
        }
        which = rng.choice(list(figures))
        prompt = f"The file {file} has one number on each line. What is the sum of {which}?"
        return Task(prompt, _Sum(file, numbers, sum(figures[which])))

    @contextmanager
    def world(self, task: Task, sandboxes: Sandboxes) -> Iterator[World]:
        problem: _Sum = task.data
        with sandboxes.take() as sandbox:
            if not sandbox.run(["tee", problem.file], "".join(f"{number}\n" for number in problem.numbers)).ok:
                raise SandboxError("the task's file could not be written within the sandbox's limits")

            def verify(episode: Episode) -> float:
                if sandbox.failure:
                    raise SandboxError(sandbox.failure)
                # Only the last number counts, so listing many gains nothing.
                return re.findall(r"\d+", episode.answer.replace(",", ""))[-1:] == [str(problem.answer)]

            yield World(servers=[create_server(lambda: sandbox)], verify=verify)
