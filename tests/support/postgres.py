"""A real Postgres server of our own, on loopback, in a temporary folder."""

import os
import secrets
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg

from pawl_cli._supervision.supervisor import free_port


def programs():
    """The folder that holds `initdb`, if there is one. Debian keeps it off the PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


class Server:
    def __init__(self, folder):
        self.port, self.password = free_port(), secrets.token_hex(8)
        self._folder = folder
        # Postgres refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(folder, self._user)
        (folder / "password").write_text(self.password)
        self._run("initdb", "--username=pawl", "--auth=scram-sha-256", "--pwfile=password", "--encoding=UTF8", "-N")

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -c unix_socket_directories=''"
        self._run("pg_ctl", "start", "--log=log", "--options", options)

    def stop(self):
        self._run("pg_ctl", "stop", "--mode=fast")

    @property
    def pid(self):
        return int((self._folder / "data/postmaster.pid").read_text().split()[0])

    def url(self, database):
        return f"postgresql://pawl:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        name = f"pawl_{secrets.token_hex(4)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"create database {name}")
        return self.url(name)

    def _run(self, program, *arguments):
        command = [programs() / program, "--pgdata=data", *arguments]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def running():
    with TemporaryDirectory(prefix="pawl-postgres-") as folder:
        server = Server(Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.stop()
