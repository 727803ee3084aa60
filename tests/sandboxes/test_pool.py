import subprocess
import sys
from contextlib import closing, suppress

import docker
import psutil
import pytest

from pawl_sandboxes import SandboxError, Sandboxes
from tests.support.containers import IMAGE
from tests.support.processes import all_gone
from tests.support.serving import eventually

OWNER = """
import sys
from pawl_sandboxes import Limits, Sandboxes
sandbox = Sandboxes(sys.argv[1], image=sys.argv[2], warm=1, limits=Limits(seconds=100)).take()
sandbox.run(["sleep", "100"])
"""


def inits(backend, owner=None):
    """The first process of each sandbox."""
    if backend.address:
        with closing(docker.DockerClient(backend.address)) as client:
            states = [each.attrs["State"] for each in client.containers.list(ignore_removed=True)]
        return [psutil.Process(state["Pid"]) for state in states if state["Running"]]
    launchers = [child for child in psutil.Process(owner).children() if child.name() == "bwrap"]
    return [init for launcher in launchers for init in launcher.children()]


def leftovers(backend):
    if not backend.address:
        return []
    with closing(docker.DockerClient(backend.address)) as client:
        return client.api.containers(all=True)


def test_each_sandbox_is_new_some_wait_ready_and_none_outlives_the_pool(backend):
    with Sandboxes(backend.name, image=IMAGE, warm=2) as sandboxes:
        with sandboxes.take() as first:
            assert first.run(["tee", "file"], "text").output == "text"
            started = eventually(lambda: len(found := inits(backend)) == 3 and found)
        with sandboxes.take() as second:
            assert not second.run(["cat", "file"]).ok
    eventually(lambda: all_gone(started) and not inits(backend) and not leftovers(backend))


def test_nothing_is_left_when_the_owner_is_killed(backend):
    with subprocess.Popen([sys.executable, "-c", OWNER, backend.name, IMAGE]) as owner:

        def busy():
            with suppress(psutil.NoSuchProcess):  # Starting a sandbox takes some short-lived ones.
                found = inits(backend, owner.pid)
                commands = [child for init in found for child in init.children() if child.name() == "sleep"]
                return len(found) == 2 and commands and found + commands

        try:
            inside = eventually(busy, 60)
        finally:
            owner.kill()
    eventually(lambda: all_gone(inside) and not leftovers(backend))


def test_a_sandbox_that_dies_raises_and_gives_no_outcome(backend):
    with Sandboxes(backend.name, image=IMAGE, warm=0) as sandboxes, sandboxes.take() as sandbox:
        (init,) = inits(backend)
        init.kill()
        with pytest.raises(SandboxError, match="the sandbox failed"):
            sandbox.run(["true"])
        assert sandbox.failure
