"""Sandboxes from any engine that speaks Docker's API, found as the `docker` command finds it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import docker
from docker.errors import DockerException, ImageNotFound
from docker.models.containers import Container
from docker.types import LogConfig, Ulimit
from docker.utils.socket import frames_iter

from pawl_sandboxes._sandbox import MIB, USER, InitProcess, Limits, SandboxError, init_command

LABEL = "pawl.sandbox"

# Headroom, so that the init process stops a command first and can say why. The container's limits are the fallback.
_SPARE_MB, _SPARE_PROCESSES = 64, 4
_ABANDONED_SECONDS = 60


class Docker:
    def __init__(self, image: str) -> None:
        self._image = image
        with _engine_errors("no Docker engine answers"):
            self._client = docker.from_env()
        with _engine_errors(f"Docker cannot get the image {image}"):
            try:
                self._client.images.get(image)
            except ImageNotFound:
                self._client.images.pull(image)
        self._remove_abandoned()

    def start(self, limits: Limits) -> InitProcess:
        with _engine_errors("Docker cannot start a container"):
            container = self._client.containers.create(self._image, **_settings(limits))
            try:
                return _Container(container)
            except BaseException:
                container.remove(force=True)
                raise

    def close(self) -> None:
        self._client.close()

    def _remove_abandoned(self) -> None:
        """Removes containers that were never started. A running one exits by itself when its owner dies."""
        with suppress(DockerException, OSError):
            for each in self._client.api.containers(all=True, filters={"label": LABEL}):
                if each["State"] != "running" and each["Created"] < time.time() - _ABANDONED_SECONDS:
                    self._client.api.remove_container(each["Id"], force=True)


def _settings(limits: Limits) -> dict[str, Any]:
    # Files in a tmpfs count as memory.
    memory = (limits.memory_mb + limits.disk_mb + _SPARE_MB) * MIB
    return {
        "entrypoint": init_command(limits, counts_own_processes=False),
        "command": [],
        "labels": [LABEL],
        "stdin_open": True,
        "auto_remove": True,
        "init": False,
        "user": f"{USER}:{USER}",
        "network_mode": "none",
        "use_config_proxy": False,
        "read_only": True,
        "tmpfs": {"/tmp": f"size={limits.disk_mb}m,mode=1777,exec"},
        "shm_size": MIB,
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges"],
        "mem_limit": memory,
        "memswap_limit": memory,
        "pids_limit": limits.processes + _SPARE_PROCESSES,
        # Some engines ask for more than they may have. `nproc` counts the user's processes in all containers.
        "ulimits": [Ulimit(name="nofile", soft=1024, hard=1024), Ulimit(name="nproc", soft=16384, hard=16384)],
        "log_config": LogConfig(type=LogConfig.types.NONE),
    }


class _Container(InitProcess):
    def __init__(self, container: Container) -> None:
        self._container = container
        self._stream: Any = container.attach_socket(params={"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1})
        # On a Unix socket the SDK hands back a read-only wrapper.
        self._socket: Any = getattr(self._stream, "_sock", self._stream)
        container.start()

    def send(self, data: bytes) -> None:
        self._socket.sendall(data)

    def chunks(self) -> Iterator[bytes]:
        return (data for _, data in frames_iter(self._stream, tty=False))

    def destroy(self) -> None:
        with suppress(DockerException, OSError):
            self._container.kill()
        with suppress(DockerException, OSError):
            self._container.remove(force=True)
        self._stream.close()
        self._socket.close()


@contextmanager
def _engine_errors(problem: str) -> Iterator[None]:
    try:
        yield
    except (DockerException, OSError) as error:
        raise SandboxError(f"{problem} ({getattr(error, 'explanation', None) or error})") from error
