"""The real `pawl` command, in processes of its own."""

import subprocess
import sys
from contextlib import closing, contextmanager, suppress

import httpx2
import psutil

from pawl_cli._supervision.supervisor import free_port
from tests.support.gateway import Client, write_config
from tests.support.serving import eventually

PAWL = [sys.executable, "-P", "-m", "pawl_cli"]


def pawl(*arguments, cwd):
    return subprocess.run([*PAWL, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=280)


@contextmanager
def serving(arguments, folder, url, seconds=200, **options):
    """Yields the process once its /health is 200. What it prints goes to `output` in the folder."""
    with (
        (folder / "output").open("a") as output,
        subprocess.Popen(arguments, cwd=folder, stdout=output, stderr=output, **options) as process,
        httpx2.Client() as http,
    ):

        def healthy():
            assert process.poll() is None, (folder / "output").read_text()
            with suppress(httpx2.TransportError):
                return http.get(f"{url}/health?scope=gateway").status_code == 200

        try:
            eventually(healthy, seconds)
            yield process
        finally:
            process.terminate()


@contextmanager
def started(command, folder, settings, servers=None, **options):
    """Yields a client once the gateway is healthy. Its `process` is the command's."""
    port = free_port()
    settings = settings | {"gateway": settings.get("gateway", {}) | {"port": port}}
    config, url = write_config(folder, settings, servers), f"http://127.0.0.1:{port}"
    arguments = [*PAWL, command, "--config", config]
    with serving(arguments, folder, url, **options) as process, closing(Client(url)) as client:
        client.process = process
        yield client


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def all_gone(processes):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return not any(map(alive, processes))
