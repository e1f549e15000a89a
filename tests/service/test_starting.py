"""A broker that can't start says why in one message, which holds no secret."""

import asyncio
import os
import socket
import sqlite3
import subprocess
from contextlib import closing

import pytest

from broker import service
from broker.config import Settings
from broker.errors import CannotStart
from broker.store.database import Database
from tests.support.broker import COMMAND, PROJECT, SOURCE, free_port

PASSWORD = "hunter2hunter2"


def refusal(**settings):
    stopped = asyncio.Event()
    stopped.set()
    defaults = {"port": 0, "sources": [SOURCE], "compute": {"endpoint": "http://127.0.0.1:9"}}
    with pytest.raises(CannotStart) as raised:
        asyncio.run(service.run(Settings(**defaults | settings), stopped, print))
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.fixture
def file(tmp_path, database_url):
    Database(Settings(database=database_url)).close()
    return tmp_path / "broker.db"


def test_without_credentials_the_command_prints_one_line(tmp_path):
    environment = {**os.environ, "HOME": str(tmp_path), "CLOUDSDK_CONFIG": str(tmp_path)}
    environment |= {"NO_GCE_CHECK": "true", "BROKER_PORT": "0"}
    environment.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
    command = [COMMAND, "serve", "--project", PROJECT, "--label", "salt=minion"]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
    )
    [message] = done.stderr.splitlines()
    assert done.returncode == 1
    assert "No Google credentials" in message


def test_a_port_in_use(database_url):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"{port}: Address already in use" in refusal(database=database_url, port=port)


def test_a_second_broker_on_one_file_even_by_another_name(broker, tmp_path):
    (tmp_path / "alias.db").symlink_to(tmp_path / "broker.db")
    assert "replicas need PostgreSQL" in refusal(database=f"sqlite:///{tmp_path}/alias.db")


def test_a_newer_format_is_left_as_it_is(file, database_url):
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '9999'")
    before = file.read_bytes()
    assert "newer release" in refusal(database=database_url)
    assert file.read_bytes() == before


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"not a database\n" * 100,
        lambda data: data[: len(data) // 2],
        lambda data: data[:-4096] + b"\xff" * 4096,
    ],
    ids=["text", "cut short", "one bad page"],
)
def test_a_damaged_file(file, database_url, spoil):
    file.write_bytes(spoil(file.read_bytes()))
    assert "restore a backup" in refusal(database=database_url)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://broker:{password}@127.0.0.1:{port}/broker", "Connection refused"),
        ("postgresql://broker@127.0.0.1:{port}/broker?password={password}", "Connection refused"),
        ("postgresql://broker:{password}@127.0.0.1:{port}/broker?ssl=on", "option"),
        ("postgresql://broker:a@{password}@127.0.0.1:{port}/broker", "%40"),
        ("postgresql://broker:{password}/broker", "expected"),
        ("mysql://broker:{password}@127.0.0.1:{port}/broker", "expected"),
        ("host=127.0.0.1 password={password}", "expected"),
        ("sqlite://data/broker.db", "sqlite:///broker.db"),
        ("sqlite:///{folder}/missing/broker.db", "No such file or directory"),
        ("sqlite:///{folder}", "unable to open"),
    ],
)
def test_a_wrong_database_setting(url, cause, tmp_path):
    message = refusal(database=url.format(password=PASSWORD, port=free_port(), folder=tmp_path))
    assert cause in message
    assert PASSWORD not in message


def test_the_database_is_for_its_owner_alone(file, start_broker):
    assert file.stat().st_mode & 0o777 == 0o600
    file.chmod(0o644)
    start_broker()
    modes = {each.name: each.stat().st_mode & 0o777 for each in file.parent.iterdir()}
    assert modes == {f"broker.db{end}": 0o600 for end in ("", "-wal", "-shm", ".lock")}
