"""A whole Pawl in a folder of its own, for the demo and the benchmarks."""

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from _pawl_core import Json, PawlError, local_key_path
from pawl_cli._supervision.children import ChildGroup
from pawl_cli._supervision.supervisor import Supervisor, free_port

T = TypeVar("T")


@contextmanager
def scratch_pawl(folder: Path, settings: Json, *, gated: bool = False) -> Iterator[Supervisor]:
    """Runs Pawl in the folder, training only on request. The processes' output goes to `pawl.log` there."""
    learner = settings.get("learner", {}) | {"schedule": "manual", "promote": "gated" if gated else "always"}
    config_file, log_file = folder / "pawl.toml", folder / "pawl.log"
    config_file.write_text(tomli_w.dumps(settings | {"gateway": {"port": free_port()}, "learner": learner}))
    with log_file.open("ab") as log, Supervisor(config_file, log) as supervisor:
        try:
            supervisor.wait_until_ready()
            yield supervisor
        except PawlError as error:
            errors = [line for line in log_file.read_text(errors="replace").splitlines() if line.startswith("Error: ")]
            raise PawlError(errors[-1].removeprefix("Error: ") if errors else str(error)) from error
        finally:
            local_key_path(supervisor.config.gateway.port).unlink(missing_ok=True)


def run_watched(processes: ChildGroup, work: Coroutine[Any, Any, T]) -> T:
    """Runs the coroutine, but raises if a process dies, since a training run would then never end."""

    async def watched() -> T:
        task = asyncio.create_task(work)
        while not (await asyncio.wait([task], timeout=1))[0]:
            processes.check()
        return task.result()

    return asyncio.run(watched())
