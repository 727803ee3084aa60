import socket
import sys

import pytest

from _pawl_core.http import listen
from pawl_cli._supervision.supervisor import free_port


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is known to keep such a port")
def test_a_free_port_is_given_to_nobody_else_but_can_be_listened_on():
    ports = {free_port() for _ in range(50)}
    for _ in range(3000):
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] not in ports
    for port in ports:
        listen("127.0.0.1", port, "port").close()
