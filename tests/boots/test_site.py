"""The manual's first path, and the units that it installs, under real systemd."""

import json
import re
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import yaml

from broker.emulator import Control, Emulator
from tests.support.broker import KEY, LABELS, PROJECT, ZONE, eventually, new_key
from tests.support.host import SETTINGS, Host
from tests.support.machine import Machine
from tests.support.salt import QUIET

ACCOUNT = f"minion@{PROJECT}.iam.gserviceaccount.com"
BACKUPS = "/var/backups/broker"
MASTER = SimpleNamespace(version="3008", port=4506)
# What Salt's package would do.
INSTALL_MASTER = f"""
ln -s /opt/salt-{MASTER.version}/bin/salt /opt/salt-{MASTER.version}/bin/salt-master /usr/bin/
useradd --system salt
install -d -o salt /etc/salt/pki/master /var/cache/salt/master /var/log/salt
cat >/usr/lib/systemd/system/salt-master.service <<UNIT
[Service]
Type=notify
NotifyAccess=all
ExecStart=/usr/bin/salt-master
[Install]
WantedBy=multi-user.target
UNIT
systemctl --quiet enable salt-master
"""


@pytest.fixture(scope="module")
def host():
    """Shared, since installing takes a minute. Each test leaves the broker running."""
    with (
        Emulator() as emulator,
        Control(emulator.url) as cloud,
        Host(cloud, cloud.create(PROJECT, ZONE, "salt")) as host,
    ):
        host.prepare(INSTALL_MASTER)
        host.write(
            "/etc/salt/master", yaml.safe_dump({"user": "salt", "worker_threads": 1, **QUIET})
        )
        host.printed = host.follow_the_manual()
        yield host


def publish(host, name, project=PROJECT):
    spec = {"labels": LABELS, "service_account": ACCOUNT, "attributes": {KEY: new_key()}}
    return host.cloud.create(project, ZONE, name, **spec)


def approved(host):
    keys = json.loads(host.shell("broker keys list --state approved --json").stdout)["keys"]
    return {key["name"] for key in keys}


def pid(host):
    return int(host.run("systemctl show --value --property MainPID broker").stdout)


@contextmanager
def booted(host, name):
    """A new VM with the metadata that `broker salt install` printed."""
    metadata = dict(re.findall(r"(?m)^  ([\w-]+)=(.*)$", host.printed))
    assert metadata["bootstrap-proof"] == "serial"
    metadata["startup-script"] = host.shell("broker guest-script").stdout
    spec = {"labels": LABELS, "service_account": ACCOUNT, "metadata": metadata}
    with Machine(host.cloud, host.cloud.create(PROJECT, ZONE, name, **spec), MASTER) as machine:
        machine.write("/etc/hosts", f"{host.address} salt\n", append=True)  # as Compute's DNS does
        machine.boot()
        yield


def becomes_a_minion(host, name):
    host.shell(f"broker wait {name} --for joined && broker wait {name} --for ready")
    ping = f"salt --out txt -I bootstrap:name:{name} test.ping"
    eventually(lambda: "True" in host.run(ping, check=False).stdout, seconds=90)


def test_a_new_vm_with_the_printed_metadata_answers(host):
    with booted(host, "new"):
        becomes_a_minion(host, "new")
    assert "Nothing was changed." in host.shell("broker salt install").stdout


def test_the_fix_for_a_source_that_no_master_reports_for(host):
    def broken_link():
        why = json.loads(host.shell("broker why early --json || true").stdout or "{}")
        return next((link for link in why.get("links", ()) if not link["ok"]), {})

    host.shell("rm /etc/salt/master.d/broker*.conf; systemctl restart salt-master")
    [master] = json.loads(host.shell("broker salt masters --json").stdout)["masters"]
    token = f"sudo -u broker broker token create admin --scope admin --config {SETTINGS}"
    host.shell(f"BROKER_TOKEN=$({token}) broker salt forget {master['name']}")
    with booted(host, "early"):
        eventually(lambda: "No master" in broken_link().get("detail", ""), seconds=90)
        host.shell(broken_link()["cure"])
        becomes_a_minion(host, "early")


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
