"""Every command in docs/cli.md, and every one that the demo prints, run as written."""

import re
import signal
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import click
import httpx

from broker.cli import app
from broker.cli.failures import Exit
from tests.cli.shell import WITH_BROKER_ON_PATH, background
from tests.support.broker import COMMAND, eventually

MANUAL = (Path(__file__).parents[2] / "docs/cli.md").read_text()
# The commands that run until they are stopped, and what shows that they work.
ENDLESS = {"broker serve": "serving", "broker emulator": "Ctrl-C", "--follow": "Following"}


def run_in_shell(line, setup="", **variables):
    sign = next((sign for start, sign in ENDLESS.items() if start in line), None)
    with background(["bash", "-eo", "pipefail", "-c", f"{setup}\n{line}"], **variables) as running:
        if sign:
            running.until(sign)
            assert running.stop() in (0, Exit.INTERRUPTED), running.read()
        else:
            assert running.process.wait(120) == 0, f"{line}\n{running.read()}"
        return running.read()


def test_the_manuals_commands_work(
    broker, cloud, minion, receiver, postgres, tmp_path, monkeypatch
):
    minion("web-1", attributes={"my-namespace/my-key": "Hello world"})
    for number in range(3):
        minion(f"frontend-{number}", group="frontend")
    [held] = broker.keys(minion("billing-legacy", age_seconds=86_400))
    (tmp_path / "pki/minions").mkdir(parents=True)
    (tmp_path / "pki/minions" / held["minion_id"]).write_text(held["public_key"])
    monkeypatch.chdir(tmp_path / "pki")  # away from the running broker's database

    stand_ins = {
        "45:de:...": held["fingerprint"],
        "/etc/salt/pki/master": str(tmp_path / "pki"),
        "https://hooks.example.com/broker": receiver.url,
        "postgresql://broker@db.internal/broker": f"'{postgres.new_database()}'",
    }
    variables = {**WITH_BROKER_ON_PATH, "BROKER_COMPUTE__ENDPOINT": cloud.url, "BROKER_PORT": "0"}
    lines = "".join(re.findall(r"(?s)```sh\n(.*?)```", MANUAL)).splitlines()
    assert "broker --version" in lines
    for line in lines:
        for example, real in stand_ins.items():
            line = line.replace(example, real)
        if "salt-old" in line:  # no sooner, since a minion must join any master to be ready
            broker.http.put("/v1/masters/salt-old", json={"revision": 0})
        printed = run_in_shell(line, **variables)
        if "webhooks create" in line:
            stand_ins["wh_5c1f0e7a9b3d2468"] = re.search(r"wh_\w+", printed)[0]


def test_the_manual_has_every_command_and_exit_code():
    context = click.Context(app.broker)
    assert "serve" in app.broker.list_commands(context)
    for name in app.broker.list_commands(context):
        for verb in getattr(app.broker.get_command(context, name), "commands", [""]):
            assert f"broker {name} {verb}".strip() in MANUAL
    for code in Exit:
        assert f"| {code} | {code.meaning} |" in MANUAL


def test_the_demos_tour_works_and_leaves_nothing_behind(tmp_path):
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(socket.create_server(("127.0.0.1", 8080)))
        real = {"BROKER_DATABASE": f"sqlite:///{tmp_path}/real.db", "TMPDIR": str(tmp_path)}
        demo = stack.enter_context(background([COMMAND, "demo"], **real))
        demo.until("Ctrl-C")
        tour = demo.read()

        with httpx.Client(follow_redirects=True, trust_env=False) as browser:
            link = re.search(r"Dashboard +(\S+)", tour)[1]
            assert "acme-prod" in browser.get(link).text

        setup = "\n".join(re.findall(r"(?m)^  (export .*)", tour))

        def paste(line):
            return run_in_shell(line, setup, PATH="/usr/bin:/bin")

        printed = [paste(line) for line in re.findall(r"(?m)^  ((?:broker|curl) .*)", tour)]
        assert {"Hello world", "1.2.3"} <= set(printed)
        eventually(lambda: "billing-legacy: ready" in paste("broker why billing-legacy"))
        assert "emulated-master" in paste("broker salt masters")

        assert demo.stop(signal.SIGINT) == 0
        assert demo.read() == tour
    assert list(tmp_path.iterdir()) == []
