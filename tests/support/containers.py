"""Podman as a Docker engine, on a socket and a store of our own, with an image made from this machine's Python."""

import os
import re
import shutil
import subprocess
import tarfile
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import docker

from tests.support.serving import eventually

IMAGE = "localhost/pawl-test:latest"
PYTHON = Path("/usr/bin/python3")

_PROGRAMS = ("python3", "sh", "cat", "true", "tee", "mkdir", "dirname", "sleep", "env", "yes")


def available():
    return os.geteuid() == 0 and PYTHON.exists() and shutil.which("podman") and shutil.which("runc")


@contextmanager
def running():
    """Yields the value for DOCKER_HOST."""
    with TemporaryDirectory(prefix="pawl-podman-") as location:
        folder = Path(location)
        podman = ["podman", "--runtime=runc", "--cgroup-manager=cgroupfs", "--events-backend=none"]
        podman += [f"--root={folder}/root", f"--runroot={folder}/run", f"--tmpdir={folder}/tmp", "--storage-driver=vfs"]
        _write_image(folder / "image.tar")
        settings = ["--change", "ENV PATH=/usr/bin"]
        subprocess.run([*podman, "import", "-q", *settings, folder / "image.tar", IMAGE], check=True)
        address = f"unix://{folder}/socket"
        with subprocess.Popen([*podman, "system", "service", "--time=0", address]) as service:

            def answers():
                with suppress(docker.errors.DockerException):
                    return docker.DockerClient(address).ping()

            try:
                eventually(answers)
                yield address
            finally:
                subprocess.run([*podman, "rm", "--all", "--force", "--time=0"], check=True)
                service.terminate()


def _write_image(path):
    library = Path("/usr/lib", PYTHON.resolve().name)
    programs = [Path("/usr/bin", name) for name in _PROGRAMS]
    linked = subprocess.run(["ldd", *programs, *library.glob("lib-dynload/*.so")], capture_output=True, text=True)

    def needed(member):
        return None if re.search(r"/(test|config-[^/]*|__pycache__|sitecustomize\.py)$", member.name) else member

    with tarfile.open(path, "w", dereference=True) as image:
        for each in sorted({*programs, library, *map(Path, re.findall(r"(/\S+) \(0x", linked.stdout))}):
            image.add(each, filter=needed)
