"""What can be checked without root. tests/boots runs the image, and the units under systemd."""

import subprocess
import sys

import pytest

from tests.deploy.files import PASSWORD, ROOT, compose, services, write_settings
from tests.support.broker import COMMAND
from tests.support.tools import tool


def test_compose_has_no_default_password_and_publishes_only_on_loopback():
    refused = compose("config")
    assert refused.returncode == 1
    assert "POSTGRES_PASSWORD" in refused.stderr
    assert services().keys() == {"broker", "postgres"}
    everything = services("--profile=demo")
    assert everything["postgres"]["environment"]["POSTGRES_PASSWORD"] == PASSWORD
    assert everything["broker"]["environment"]["PGPASSWORD"] == PASSWORD
    ports = [port for service in everything.values() for port in service.get("ports", [])]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 2


def test_the_health_check_finds_the_port_and_tls_in_the_settings(tmp_path, start_broker, certify):
    def is_healthy():
        check = [sys.executable, ROOT / "deploy/healthcheck.py"]
        return subprocess.run(check, cwd=tmp_path, capture_output=True).returncode == 0

    files = certify()
    broker = start_broker(**files)
    write_settings(tmp_path / "broker.toml", "http://x", port=broker.settings["port"], **files)
    assert is_healthy()
    broker.stop()
    assert not is_healthy()


@pytest.mark.parametrize(
    "check",
    [
        "verify --recursive-errors=no broker.service broker-backup.service broker-backup.timer",
        "security --offline=true --threshold=15 ./broker.service",
    ],
)
def test_systemd_finds_the_units_sound(check, tmp_path):
    for unit in ROOT.glob("deploy/broker*"):
        text = unit.read_text().replace("/opt/broker/bin/broker", COMMAND)
        (tmp_path / unit.name).write_text(text)
    command = [tool("systemd-analyze"), *check.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_shellcheck_passes_the_installer():
    subprocess.run([tool("shellcheck"), ROOT / "deploy/install.sh"], check=True)
