"""Sandboxes from Linux namespaces, for machines without Docker."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pawl_sandboxes._sandbox import MIB, USER, InitProcess, Limits, SandboxError, init_command

# The system's programs and libraries are all that a sandbox sees of the host.
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")


class Bubblewrap:
    def __init__(self) -> None:
        if (program := shutil.which("bwrap")) is None:
            raise SandboxError("bwrap is not installed")
        self._program = program

    def start(self, limits: Limits) -> InitProcess:
        command = [self._program, *_isolation(limits), "--", *init_command(limits, counts_own_processes=True)]
        # Root mapped into a namespace is still root to the kernel, which would not count its processes.
        user: dict[str, Any] = {"user": USER, "group": USER, "extra_groups": []} if os.geteuid() == 0 else {}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        try:
            environment = {"PATH": "/usr/local/bin:/usr/bin:/bin"}
            return _Namespace(subprocess.Popen(command, env=environment, cwd="/", process_group=0, **pipes, **user))
        except OSError as error:
            raise SandboxError(f"cannot start bwrap: {error.strerror}") from error

    def close(self) -> None:
        pass


def _isolation(limits: Limits) -> list[str]:
    # --die-with-parent would tie it to the starting thread. Instead, the init process exits when its input closes.
    flags = ["--unshare-all", "--unshare-user", "--disable-userns", "--as-pid-1", "--new-session"]
    flags += ["--uid", str(USER), "--gid", str(USER), "--cap-drop", "ALL", "--hostname", "sandbox"]
    for path in map(Path, _SYSTEM):
        flags += ["--symlink", str(path.readlink())] if path.is_symlink() else ["--ro-bind-try", str(path)]
        flags.append(str(path))
    flags += ["--proc", "/proc", "--dev", "/dev", "--size", str(MIB), "--tmpfs", "/dev/shm"]
    flags += ["--size", str(limits.disk_mb * MIB), "--tmpfs", "/tmp"]
    return [*flags, "--remount-ro", "/dev", "--remount-ro", "/"]


class _Namespace(InitProcess):
    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin
        assert process.stdout
        self._process, self._input, self._output = process, process.stdin, process.stdout

    def send(self, data: bytes) -> None:
        with suppress(BrokenPipeError):  # What it printed before it exited explains more.
            self._input.write(data)
            self._input.flush()

    def chunks(self) -> Iterator[bytes]:
        return iter(self._output.readline, b"")

    def destroy(self) -> None:
        with suppress(BrokenPipeError):
            self._input.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
            self._output.close()
        self._process.kill()
