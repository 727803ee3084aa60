"""Runs real servers on loopback, in threads."""

import threading
import time
from contextlib import contextmanager

from _pawl_core.config.serving import GatewayConfig
from _pawl_core.http import listen
from _pawl_core.http.server import new_server


def eventually(check, seconds=30):
    """Returns the first true result of `check`."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.02)
    return result


@contextmanager
def running(app, port=0, settings=None):
    """Yields the server's URL."""
    listener = listen("127.0.0.1", port, "the test")
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    server = new_server(app, (settings or GatewayConfig()).model_copy(update={"drain_seconds": 1}))
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    thread.start()
    eventually(lambda: server.started)
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()


def port_of(url):
    return int(url.rpartition(":")[2])
