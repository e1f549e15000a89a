"""A real, throwaway PostgreSQL server on a free loopback port."""

import itertools
import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Self

import psycopg

from tests.support.broker import free_port
from tests.support.tools import tool


class Postgres:
    """Runs inside `with`. In between, `stop` and `start` make an outage that keeps the data."""

    def __init__(self) -> None:
        self.port = free_port()
        self._names = (f"test_{number}" for number in itertools.count(1))
        self._owner: dict[str, Any] = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            self._owner = {"user": nobody.pw_uid, "group": nobody.pw_gid}

    def __enter__(self) -> Self:
        self._data = Path(tempfile.mkdtemp(prefix="postgres-"))
        if self._owner:
            shutil.chown(self._data, **self._owner)
        self._run("initdb", "-U", "broker", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self._data)

    def start(self) -> None:
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c fsync=off -c max_connections=300"
        self._run("pg_ctl", "start", "--wait", "--log=server.log", "-o", options)

    def stop(self) -> None:
        if (self._data / "postmaster.pid").exists():
            self._run("pg_ctl", "stop", "--wait", "--mode=fast")

    def new_database(self) -> str:
        """Create an empty database and give its URL."""
        server, name = f"postgresql://broker@127.0.0.1:{self.port}", next(self._names)
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def _run(self, program: str, *arguments: str) -> None:
        command = [tool(program), "-D", self._data, *arguments]
        done = subprocess.run(
            command, cwd=self._data, capture_output=True, text=True, **self._owner
        )
        if done.returncode:
            logs = "".join(log.read_text() for log in self._data.glob("server.log"))
            raise RuntimeError(f"{program} failed: {done.stderr}{logs}")
