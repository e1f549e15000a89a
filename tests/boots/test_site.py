"""The manual's first path, and the units that it installs, under real systemd."""

import json

import pytest

from broker.emulator import Control, Emulator
from tests.support.broker import KEY, LABELS, PROJECT, ZONE, eventually, new_key
from tests.support.host import SETTINGS, Host

ACCOUNT = f"minion@{PROJECT}.iam.gserviceaccount.com"
BACKUPS = "/var/backups/broker"


@pytest.fixture(scope="module")
def host():
    """Shared, since installing takes a minute. Each test leaves the broker running."""
    with (
        Emulator() as emulator,
        Control(emulator.url) as cloud,
        Host(cloud, cloud.create(PROJECT, ZONE, "salt")) as host,
    ):
        host.follow_the_manual(until="broker salt install")
        yield host


def publish(host, name, project=PROJECT):
    spec = {"labels": LABELS, "service_account": ACCOUNT, "attributes": {KEY: new_key()}}
    return host.cloud.create(project, ZONE, name, **spec)


def approved(host):
    keys = json.loads(host.shell("broker keys list --state approved --json").stdout)["keys"]
    return {key["name"] for key in keys}


def pid(host):
    return int(host.run("systemctl show --value --property MainPID broker").stdout)


def test_the_broker_runs_in_its_sandbox_and_comes_back_after_a_crash_or_a_reboot(host):
    publish(host, "web-1")
    eventually(lambda: "web-1" in approved(host))
    status = host.run(f"cat /proc/{pid(host)}/status").stdout
    assert "NoNewPrivs:\t1" in status
    assert "Seccomp:\t2" in status
    assert host.run("stat -c '%U %a' /var/lib/broker/broker.db").stdout == "broker 600\n"

    crashed = pid(host)
    host.run(f"kill -KILL {crashed}")
    eventually(lambda: pid(host) not in (0, crashed))
    host.reboot()
    assert "web-1" in approved(host)
    assert host.run("systemctl is-active broker-backup.timer").stdout == "active\n"


def test_systemctl_reload_applies_the_settings_or_fails_and_says_why(host):
    before, settings = pid(host), host.read(SETTINGS)
    host.write(SETTINGS, f"port = 9\n{settings}")
    assert host.run("systemctl reload broker", check=False).returncode == 1
    eventually(lambda: "Kept the old settings. Only a restart can change port." in host.journal())

    lab = '[[sources]]\nproject = "acme-lab"\nlabels = {salt = "*"}\nservice_accounts = ["*"]\n'
    host.write(SETTINGS, settings + lab)
    publish(host, "lab-1", "acme-lab")
    host.run("systemctl reload broker")
    eventually(lambda: "lab-1" in approved(host))
    assert pid(host) == before


def test_a_backup_removes_the_oldest_only_once_it_has_succeeded(host):
    def backups():
        return set(host.run(f"ls {BACKUPS}").stdout.split())

    old = [f"scheduled-200001{day:02}T000000Z.db" for day in range(1, 21)]
    host.run(f"cd {BACKUPS} && rm -f ./* && touch by-hand.db {' '.join(old)}")
    settings = host.read(SETTINGS)
    host.write(SETTINGS, "not TOML")
    assert host.run("systemctl start broker-backup", check=False).returncode == 1
    host.write(SETTINGS, settings)
    assert backups() == {"by-hand.db", *old}

    host.run("systemctl start broker-backup")
    [new] = backups() - {"by-hand.db", *old}
    assert backups() == {"by-hand.db", *old[-13:], new}
    query = f"import sqlite3; print(*sqlite3.connect('{BACKUPS}/{new}').iterdump())"
    assert "'salt'" in host.run(f'python3 -c "{query}"').stdout  # the master's token


def test_installing_again_backs_up_and_restarts(host):
    before = pid(host)
    host.shell(f"rm -f {BACKUPS}/*; deploy/install.sh; ls {BACKUPS}/scheduled-*; broker sources")
    assert pid(host) != before
