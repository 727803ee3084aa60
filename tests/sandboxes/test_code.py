"""The `code` server on both back ends. Each hog would stop by itself, well above its limit, if nothing else did."""

import json
import re
import socket
from pathlib import Path
from tempfile import NamedTemporaryFile

import pytest

from tests.support.tools import bundled

LIMITS = ["--seconds", 5, "--memory-mb", 200, "--processes", 12, "--disk-mb", 4, "--output-bytes", 2000]

HOGS = {
    "an endless loop": ("import time\nend = time.time() + 60\nwhile time.time() < end: pass", "more than 5 s"),
    "a fork loop": (
        "import os, time\nfor _ in range(6):\n  try: os.fork()\n  except OSError: pass\ntime.sleep(20)",
        "more than 12 processes",
    ),
    "a memory hog": ("held = [b'x' * 2**20 for _ in range(600)]", "MemoryError|more than 200 MB"),
    "a hog of shared memory": (
        "import mmap, time\nheld = mmap.mmap(-1, 600 * 2**20)\n"
        "for _ in range(600): held.write(b'x' * 2**20); time.sleep(0.002)\ntime.sleep(1)",
        "more than 200 MB",
    ),
    "a disk filler": ("for n in range(64): open(f'junk{n}', 'wb').write(b'x' * 2**20)", "filled the disk"),
    "a flood of empty files": (
        "import os, time\nfor n in range(20_000): os.mknod(f'junk{n}')\ntime.sleep(1)",
        "filled the disk",
    ),
    "an output flood": ("for _ in range(10**6): print('x' * 100)", "more than 2000 bytes"),
    "a process left running": ("import subprocess\nsubprocess.Popen(['sleep', '20'])", "left processes running"),
}


@pytest.fixture(scope="module")
def code(backend):
    with bundled("code", *backend.arguments, *LIMITS, PAWL_API_KEY="secret") as tools:
        yield tools


def test_files_last_between_calls_and_their_names_stay_text(code):
    name = "notes/-a $(b) 'c'.txt"
    code.works("write_file", path=name, text="één\n")
    assert code.works("read_file", path=name) == "één\n"
    assert code.works("python", code="import os; print(os.listdir('notes'))") == f"{[name.removeprefix('notes/')]}\n"
    assert code.works("shell", command="cat notes/*") == "één\n"


def test_a_mistake_is_a_tool_error_that_shows_it(code):
    assert "ZeroDivisionError" in code.fails("python", code="1 / 0")
    assert "Exit status 3" in code.fails("shell", command="exit 3")
    assert "No such file" in code.fails("read_file", path="absent")
    assert "characters at most" in code.fails("python", code="#" * 2**21)


@pytest.mark.parametrize("hog", HOGS)
def test_a_hog_ends_as_a_tool_error_and_the_sandbox_goes_on(code, hog):
    program, complaint = HOGS[hog]
    code.works("write_file", path="kept", text="still here")
    said = code.fails("python", code=program)
    assert re.search(complaint, said)
    assert len(said) < 2200
    after = "import glob, os\nfor f in glob.glob('junk*'): os.remove(f)\nprint(len(glob.glob('/proc/[0-9]*')))"
    assert code.works("python", code=after) == "2\n"  # The init process, and this.
    assert code.works("read_file", path="kept") == "still here"


def test_a_host_file_cannot_be_read_and_the_system_cannot_be_changed(code):
    with NamedTemporaryFile(dir="/tmp") as file:
        Path(file.name).chmod(0o644)
        assert "No such file" in code.fails("read_file", path=file.name)
    assert "No such file" in code.fails("read_file", path=__file__)
    assert "Read-only file system" in code.fails("write_file", path="/usr/pawl-test", text="x")


def test_a_server_on_the_hosts_loopback_cannot_be_reached(code):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        said = code.fails("python", code=f"import socket; socket.create_connection({server.getsockname()}, 2)")
        assert "refused" in said or "unreachable" in said
        with pytest.raises(BlockingIOError):
            server.accept()
        socket.create_connection(server.getsockname()).close()  # From outside, it can.
    assert code.works("python", code="import socket; print(socket.if_nameindex())") == "[(1, 'lo')]\n"


def test_code_is_not_root_and_gets_none_of_the_hosts_environment(code):
    program = "import json, os; print(json.dumps([os.getuid(), sorted(os.environ), open('/proc/self/status').read()]))"
    user, variables, status = json.loads(code.works("python", code=program))
    assert (user, variables) == (65534, ["HOME", "LANG", "PATH"])
    assert "CapEff:\t0000000000000000" in status
    assert "NoNewPrivs:\t1" in status


def test_with_no_back_end_code_is_refused(tmp_path):
    with bundled("code", PATH=str(tmp_path), DOCKER_HOST=f"unix://{tmp_path}/absent") as code:
        said = code.fails("python", code=f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "never run without a sandbox" in said
    assert not (tmp_path / "ran").exists()
