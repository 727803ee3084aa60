"""One sandbox, whichever back end isolates it."""

import json
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from importlib.resources import files
from typing import Literal

MIB = 2**20
# The uid and gid of `nobody`.
USER = 65534
MAX_INPUT_CHARACTERS = MIB

# The init process enforces the time limit. If it has not answered this much later, the sandbox is destroyed.
_GRACE_SECONDS = 30


class SandboxError(Exception):
    """No sandbox could be started, or this one broke. It says nothing about the code that was to run."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """`disk_mb` holds for a sandbox's life, and the others for each command."""

    seconds: float = 10
    memory_mb: int = 512
    processes: int = 64
    disk_mb: int = 64
    output_bytes: int = 16_000

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not value > 0:
                raise ValueError(f"{name} should be greater than 0")


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    # Standard output and standard error together.
    output: str
    # Why the command was stopped. "background": it left processes running.
    limit: Literal["time", "memory", "processes", "disk", "output", "background"] | None

    @property
    def ok(self) -> bool:
        return self.exit_code == 0 and self.limit is None


class InitProcess(ABC):
    """What a back end provides: an isolated init process, with its standard input and output."""

    @abstractmethod
    def send(self, data: bytes) -> None: ...

    @abstractmethod
    def chunks(self) -> Iterator[bytes]:
        """Yields what the init process prints, until it exits."""

    @abstractmethod
    def destroy(self) -> None:
        """Kills the process. It may be called from any thread, and more than once."""


def init_command(limits: Limits, *, counts_own_processes: bool) -> list[str]:
    """Returns the command for PID 1. RLIMIT_NPROC counts a sandbox's own processes only in its own user namespace."""
    source = files(__package__).joinpath("_init.py").read_text(encoding="utf-8")
    return ["python3", "-I", "-c", source, json.dumps(asdict(limits) | {"counts_own_processes": counts_own_processes})]


class Sandbox(AbstractContextManager["Sandbox"]):
    """Commands run one at a time in `/tmp`. Files stay from one to the next, and processes do not."""

    def __init__(self, process: InitProcess, limits: Limits) -> None:
        self.limits = limits
        # Why the sandbox broke, if it has.
        self.failure: str | None = None
        self._process = process
        self._chunks = process.chunks()
        self._lock = threading.Lock()

    def run(self, command: Sequence[str], input: str = "") -> Outcome:
        """Blocks until the command has ended or met a limit."""
        if len(input) + sum(map(len, command)) > MAX_INPUT_CHARACTERS:
            raise ValueError(f"a command and its input may have {MAX_INPUT_CHARACTERS} characters at most")
        with self._lock:
            if self.failure is None:
                watchdog = threading.Timer(self.limits.seconds + _GRACE_SECONDS, self._process.destroy)
                watchdog.start()
                try:
                    return self._exchange(json.dumps({"command": list(command), "input": input}))
                except (OSError, ValueError) as error:
                    self.failure = f"the sandbox failed: {error}"
                    self._process.destroy()
                finally:
                    watchdog.cancel()
            raise SandboxError(self.failure)

    def close(self) -> None:
        self._process.destroy()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _exchange(self, request: str) -> Outcome:
        self._process.send(request.encode() + b"\n")
        reply = bytearray()
        for chunk in self._chunks:
            reply += chunk
            if reply.startswith(b"{") and reply.endswith(b"\n"):
                return Outcome(**json.loads(reply))
        raise OSError((reply.decode(errors="replace").strip().splitlines() or ["it is gone"])[-1])
