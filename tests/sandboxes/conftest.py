import shutil
from dataclasses import dataclass

import pytest

from tests.support import containers


@dataclass
class Backend:
    name: str
    # For Docker.
    address: str | None = None

    @property
    def arguments(self):
        return ["--backend", self.name, "--image", containers.IMAGE]


@pytest.fixture(scope="package", params=["bubblewrap", pytest.param("docker", marks=pytest.mark.slow)])
def backend(request):
    if request.param == "bubblewrap":
        if not (shutil.which("bwrap") and containers.PYTHON.exists()):
            pytest.skip("bubblewrap or the system's Python is not installed; `.ci/run` installs them")
        yield Backend("bubblewrap")
        return
    if not containers.available():
        pytest.skip("this needs root, podman and runc; `.ci/run` installs them")
    with containers.running() as address, pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCKER_HOST", address)
        yield Backend("docker", address)
