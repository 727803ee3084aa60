"""The real `pawl` command, in processes of its own."""

import subprocess
import sys
from contextlib import closing, contextmanager, suppress

import httpx2
import psutil

from pawl_cli._supervisor import free_port
from tests.support.gateway import Client, write_config
from tests.support.serving import eventually

PAWL = [sys.executable, "-m", "pawl_cli"]


def pawl(*arguments, cwd):
    return subprocess.run([*PAWL, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=280)


@contextmanager
def started(command, folder, settings):
    """Yields a client once the gateway is healthy. Its `process` is the command's."""
    port = free_port()
    config = write_config(folder, settings | {"gateway": {"port": port}})
    with (
        (folder / "output").open("w") as output,
        subprocess.Popen([*PAWL, command, "--config", config], stdout=output, stderr=output) as process,
        closing(Client(f"http://127.0.0.1:{port}")) as client,
    ):

        def healthy():
            assert process.poll() is None, (folder / "output").read_text()
            with suppress(httpx2.TransportError):
                return client.http.get("/health").status_code == 200

        try:
            eventually(healthy, 200)
            client.process = process
            yield client
        finally:
            process.terminate()


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def all_gone(processes):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return not any(map(alive, processes))
