"""`serve`, `emulator`, `token` and `db`."""

import signal
import socket

import httpx
import pytest

from broker.cli.failures import Exit
from broker.emulator import Control
from tests.cli.shell import background
from tests.support.broker import COMMAND, KEY, LABELS, PROJECT, ZONE, eventually, new_key


def test_options_stand_in_for_a_file_and_both_servers_stop_cleanly(cli, monkeypatch):
    monkeypatch.setenv("BROKER_TOKEN", cli("token", "create", "me", "--scope", "read").ok())
    source = ["--project", PROJECT, "--label", "salt=minion", "--service-account", "*"]
    with background([COMMAND, "emulator", "--port", "0"]) as emulator:
        endpoint = emulator.until(r"(http://\S+)\n")[1]
        with Control(endpoint) as cloud:
            cloud.create(
                PROJECT, ZONE, "web-1", labels=LABELS, attributes={KEY: (key := new_key())}
            )
        command = [COMMAND, "serve", *source, "--port", "0"]
        with background(command, BROKER_COMPUTE__ENDPOINT=endpoint) as serving:
            monkeypatch.setenv("BROKER_URL", serving.until(r'"url": "(.*?)"')[1])
            assert cli("wait", "web-1", "--for", "key").ok() == key
            assert serving.stop(signal.SIGTERM) == 0
        assert emulator.stop() == 0


def test_a_wrong_setting_is_one_message(cli, tmp_path):
    (tmp_path / "typo.toml").write_text("prot = 1")
    assert "Unknown setting prot" in cli("serve", "--config", "typo.toml").error(Exit.FAILED)
    assert "No such file" in cli("serve", "--config", "none.toml").error(Exit.FAILED)
    assert "--label" in cli("serve", "--project", PROJECT).error(Exit.USAGE)
    assert "project" in cli("serve", "--project", "No!", "--label", "a=b").error(Exit.FAILED)
    assert "--port" in cli("serve", "--port", 70_000).error(Exit.USAGE)


@pytest.mark.parametrize("command", [["serve", "--project", "p", "--label", "a=b"], ["emulator"]])
def test_a_port_in_use_is_one_message(command, cloud, monkeypatch):
    monkeypatch.setenv("BROKER_COMPUTE__ENDPOINT", cloud.url)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with background([COMMAND, *command, "--port", str(port)]) as starting:
            assert starting.process.wait(120) == Exit.FAILED
            [line] = starting.read().splitlines()
    assert line.startswith(f"broker: Can't listen on 127.0.0.1:{port}")


def test_a_token_works_within_its_limits_until_it_is_revoked(cli, broker):
    limits = ["--scope", "READ", "--project", "acme-lab", "--expires", "90d"]
    [secret] = cli("token", "create", "ci", *limits).ok().splitlines()
    with broker.client(secret) as http:
        assert http.get("/v1/sources").json() == {"sources": [], "removed_projects": []}
        listed = cli("token", "list").ok()
        assert ["ci", "active", "read", "acme-lab"] in [r.split()[:4] for r in listed.splitlines()]
        assert secret not in listed
        cli("token", "create", "ci", *limits).error(Exit.REFUSED)

        cli("token", "revoke", "ci").ok()
        eventually(lambda: http.get("/v1/sources").status_code == httpx.codes.UNAUTHORIZED)
    cli("token", "revoke", "ci").error(Exit.NOT_FOUND)


def test_a_malformed_token_creates_nothing(cli, tmp_path):
    for wrong in (
        ["a b", "--scope", "read"],
        ["ci"],
        ["ci", "--scope", "root"],
        ["ci", "--scope", "read", "--expires", "0"],
        ["ci", "--scope", "read", "--expires", "soon"],
        ["ci", "--scope", "read", "--project", "No!"],
    ):
        cli("token", "create", *wrong).error(Exit.USAGE)
    assert list(tmp_path.iterdir()) == []


def test_a_missing_database_is_not_taken_for_an_empty_one(cli, tmp_path):
    for command in (["token", "list"], ["db", "backup", "b.db"], ["db", "copy", "sqlite:///c.db"]):
        assert "There is no database" in cli(*command).error(Exit.FAILED)
    assert list(tmp_path.iterdir()) == []


def test_a_backup_and_a_copy_hold_the_data(cli, monkeypatch):
    cli("token", "create", "ci", "--scope", "read").ok()
    tokens = cli("token", "list", "--json").json()
    cli("db", "backup", "backup.db").ok()
    assert "exists already" in cli("db", "backup", "backup.db").error(Exit.FAILED)
    cli("db", "copy", "sqlite:///copy.db").ok()
    assert "not empty" in cli("db", "copy", "sqlite:///copy.db").error(Exit.FAILED)
    cli("db", "copy", "copy.db").error(Exit.USAGE)
    for file in ("backup.db", "copy.db"):
        monkeypatch.setenv("BROKER_DATABASE", f"sqlite:///{file}")
        assert cli("token", "list", "--json").json() == tokens
