"""Runs inside a sandbox as its first process, and holds each command to the limits.

Requests and replies are lines of JSON. When standard input closes, however the owner went, it exits and the sandbox
goes with it. It runs on the sandbox's own Python, so it keeps to the standard library of 3.9.
"""

from __future__ import annotations

import ctypes
import json
import os
import resource
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

MIB = 2**20
TICK_SECONDS = 0.02
# Each file costs kernel memory, which a size limit does not count.
MAX_FILES = 10_000
FOLDERS = ("/tmp", "/dev/shm")
PR_SET_DUMPABLE = 4


def confine(limits: dict[str, Any]) -> None:
    """Sets the resource limits. It runs in the command's process, before exec."""
    ceilings = {resource.RLIMIT_DATA: limits["memory_mb"] * MIB, resource.RLIMIT_CORE: 0, resource.RLIMIT_NOFILE: 256}
    ceilings[resource.RLIMIT_FSIZE] = limits["disk_mb"] * MIB
    if limits["counts_own_processes"]:
        ceilings[resource.RLIMIT_NPROC] = limits["processes"] + 2
    for kind, ceiling in ceilings.items():
        resource.setrlimit(kind, (ceiling, ceiling))
    os.nice(19)


def processes() -> list[int]:
    """Returns the resident bytes of each living process but this one."""
    sizes = []
    for statm in Path("/proc").glob("[0-9]*/statm"):
        with suppress(OSError, IndexError):
            if statm.parent.name != "1" and (pages := int(statm.read_text().split()[1])):
                sizes.append(pages * resource.getpagesize())
    return sizes


def files() -> int:
    return sum(usage.f_files - usage.f_ffree for usage in map(os.statvfs, FOLDERS))


def free_blocks() -> int:
    return os.statvfs(FOLDERS[0]).f_bavail


def watch(process: subprocess.Popen[bytes], output: bytearray, limits: dict[str, Any]) -> str | None:
    """Collects output until the command ends. Returns the limit that it met, if any."""
    assert process.stdout
    pipe, deadline = process.stdout.fileno(), time.monotonic() + limits["seconds"]
    sources, allowed_files = [0, pipe], max(MAX_FILES, files())
    while True:
        ended = process.poll() is not None
        ready = select.select(sources, [], [], 0 if ended else TICK_SECONDS)[0]
        if 0 in ready:
            sys.exit()
        if ready:
            output += (chunk := os.read(pipe, MIB))
            sources = sources if chunk else [0]
        running = processes()
        exceeded = {
            "output": len(output) > limits["output_bytes"],
            "memory": sum(running) > limits["memory_mb"] * MIB,
            "processes": len(running) > limits["processes"],
            "disk": files() > allowed_files,
            "time": time.monotonic() > deadline,
            "background": ended and not ready and bool(running),
        }
        limit = next((name for name, met in exceeded.items() if met), None)
        if limit or (ended and not ready):
            return limit


def kill_all() -> None:
    """Kills every other process of the sandbox. In a process namespace, -1 reaches that namespace alone."""
    with suppress(ChildProcessError):
        while True:
            with suppress(ProcessLookupError):
                os.kill(-1, signal.SIGKILL)
            os.wait()


def run(request: dict[str, Any], limits: dict[str, Any]) -> dict[str, Any]:
    output, had_room = bytearray(), free_blocks() > 0
    with os.fdopen(os.memfd_create("input"), "w+b") as stdin:
        stdin.write(request["input"].encode(errors="replace"))
        stdin.seek(0)
        try:
            process = subprocess.Popen(
                request["command"],
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={"PATH": os.environ["PATH"], "HOME": FOLDERS[0], "LANG": "C.UTF-8"},
                preexec_fn=lambda: confine(limits),
            )
        except (OSError, ValueError) as error:
            return {"exit_code": 127, "output": str(error), "limit": None}
    with process:
        try:
            limit = watch(process, output, limits)
        finally:
            process.kill()
            process.wait()
            kill_all()
    if had_room and not free_blocks():
        limit = limit or "disk"
    text = output[: limits["output_bytes"]].decode(errors="replace")
    return {"exit_code": process.returncode, "output": text, "limit": limit}


def main() -> None:
    if os.getpid() != 1:
        sys.exit("the init process must have a process namespace of its own")
    limits = json.loads(sys.argv[1])
    # Should memory run out unseen, the kernel ends this sandbox before anything of the host's.
    Path("/proc/self/oom_score_adj").write_text("1000")
    # Commands run as the same user. Without a handler they cannot signal this process, nor read it unless it dumps.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    os.chdir(FOLDERS[0])
    for line in sys.stdin:
        print(json.dumps(run(json.loads(line), limits)), flush=True)


if __name__ == "__main__":
    main()
