"""Neither Docker nor systemd runs here: their files are checked, and their commands run plainly."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.broker import COMMAND, PROJECT, eventually, free_port
from tests.support.tools import tool

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
UNIT = (ROOT / "deploy/broker.service").read_text()
PASSWORD = "p@ss/w:rd"


def instructions(name):
    return re.findall(rf"^{name} (.*)$", DOCKERFILE, re.MULTILINE)


def compose(*arguments, **variables):
    command = [tool("docker-compose"), "--env-file", os.devnull, *arguments]
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)


def services(*options):
    done = compose(*options, "config", "--format=json", POSTGRES_PASSWORD=PASSWORD)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def write_settings(file, cloud, **more):
    file.write_text(
        "".join(f"{name} = {json.dumps(value, default=str)}\n" for name, value in more.items())
        + f'compute.endpoint = "{cloud.url}"\n'
        + f'sources = [{{project = "{PROJECT}", labels = {{salt = "minion"}}}}]\n'
    )


def is_healthy(**place):
    [check] = instructions("HEALTHCHECK")
    _, script = json.loads(check.partition(" CMD ")[2])
    command = [sys.executable, ROOT / "deploy" / Path(script).name]
    return subprocess.run(command, capture_output=True, **place).returncode == 0


@contextmanager
def healthy(command, folder, variables):
    place = {"cwd": folder, "env": os.environ | variables}
    with subprocess.Popen(command, **place) as process:
        try:
            eventually(lambda: process.poll() is not None or is_healthy(**place), 120)
            assert process.poll() is None
            yield place
        finally:
            process.terminate()
    assert process.returncode == 0
    assert not is_healthy(**place)


def as_a_process(service, folder, swaps):
    """With loopback for the container's own addresses."""

    def here(text):
        for old, new in {"0.0.0.0": "127.0.0.1", **swaps}.items():
            text = text.replace(old, new)
        return text

    variables = dict(line.split("=", 1) for line in instructions("ENV")) | service["environment"]
    del variables["PATH"]
    assert json.loads(*instructions("ENTRYPOINT")) == ["broker"]
    command = [COMMAND, *map(here, service["command"] or json.loads(*instructions("CMD")))]
    return healthy(command, folder, {name: here(value) for name, value in variables.items()})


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


def test_the_composed_broker_runs(tmp_path, cloud, postgres, certify):
    service, url = services()["broker"], postgres.new_database()
    [mount] = service["volumes"]
    settings = Path(mount["target"]).relative_to(instructions("WORKDIR")[-1])
    write_settings(tmp_path / settings, cloud, port=free_port(), **certify())
    swaps = {"@postgres/broker": "@" + url.partition("@")[2]}
    with as_a_process(service, tmp_path, swaps) as place:
        create = [COMMAND, "token", "create", "admin", "--scope", "admin"]
        assert subprocess.check_output(create, **place).startswith(b"bbt_")
    assert not list(tmp_path.glob("*.db"))


def test_the_composed_demo_runs(tmp_path):
    service = services("--profile=demo")["demo"]
    [port] = service["ports"]
    with as_a_process(service, tmp_path, {str(port["target"]): str(free_port())}):
        assert list(tmp_path.iterdir()) == []


def test_the_image_gets_all_that_the_package_needs_and_is_not_root(tmp_path):
    copies = [re.sub(r"--chmod=\S+ ", "", line).split() for line in instructions("COPY")]
    sources = {path for words in copies if "--from=build" not in words for path in words[:-1]}
    admitted = re.findall(r"^!(.*)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert sources == set(admitted)
    for source in sources:
        (tmp_path / source).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / source).is_dir():
            ignored = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / source, tmp_path / source, symlinks=True, ignore=ignored)
        else:
            shutil.copy(ROOT / source, tmp_path / source)

    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-twheel"], cwd=tmp_path, check=True
    )
    with zipfile.ZipFile(*tmp_path.glob("dist/*.whl")) as wheel:
        assert wheel.read("broker/salt/guest.sh").startswith(b"#!/bin/sh")
        assert "broker/migrations/env.py" in wheel.namelist()
    assert instructions("USER") == ["10001:10001"]


@pytest.mark.parametrize(
    "check", [["verify", "--recursive-errors=no"], ["security", "--offline=true", "--threshold=15"]]
)
def test_systemd_finds_the_unit_sound(check, tmp_path):
    unit = tmp_path / "broker.service"
    unit.write_text(UNIT.replace("/opt/broker/bin/broker", COMMAND))
    done = subprocess.run([tool("systemd-analyze"), *check, unit], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_the_units_command_runs(tmp_path, cloud):
    [line] = re.findall(r"^ExecStart=/opt/broker/bin/broker (.*)$", UNIT, re.MULTILINE)
    write_settings(tmp_path / "broker.toml", cloud, port=free_port())
    with healthy([COMMAND, *line.replace("/etc/broker/", "").split()], tmp_path, {}):
        assert (tmp_path / "broker.db").exists()
