"""The commands that the README and the manual show, run in the order of their page."""

import json
import os
import re
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.cli.shell import WITH_BROKER_ON_PATH, background, on_terminal
from tests.support.broker import (
    KEY,
    LABELS,
    PROJECT,
    QUICK,
    STATUS,
    Broker,
    eventually,
    free_port,
    new_key,
)
from tests.support.host import first_path

ROOT = Path(__file__).parents[2]
WITH_TESTS_OF_THEIR_OWN = {"incidents.md", "cli.md", "emulator.md", "guest-script.md"}

RUN = (
    r"(export )?(BROKER_\w+=|broker (?!salt install)|curl |grep |mkdir )"
    r"|(sudo|docker compose exec) .*broker "
)
NOT_RUN = {
    r"make ": "it starts these tests, or the demo that tests/cli runs",
    r"python3\S* -m venv |\S*pip install ": "tests/cli/test_installed.py installs the package",
    r"(\w+=\w+ )?docker |\(umask .* > \.env\)": "needs Docker; tests/boots runs the image",
    r"deploy/install|install |systemctl ": "changes the host; tests/boots runs it on a booted one",
    r"salt(-call|-key)? ": "Salt's own; tests/salt has real masters and minions",
    r"broker salt install": "needs a master; tests/salt/test_install.py runs it on real ones",
    r"rm -rf /etc/salt/": "deletes the host's files",
}
ASK_FIRST = ("broker salt adopt", "broker keys reject")

SETTINGS = f"""
[[sources]]
project = "{PROJECT}"
labels = {{ salt = "minion" }}
service_accounts = ["*"]
"""


def commands_in(page):
    text = page.read_text().replace(first_path("sh"), "")  # tests/boots runs that on a booted host
    blocks = re.findall(r"(?s)```(sh|bash|shell|console)\n(.*?)```", text)
    return [
        command
        for language, block in blocks
        for line in block.replace("\\\n", "").splitlines()
        if (language != "console" or line.lstrip().startswith("$ "))
        and (command := line.strip().removeprefix("$ "))
    ]


PAGES = {
    page.name: commands
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if page.name not in WITH_TESTS_OF_THEIR_OWN and (commands := commands_in(page))
}
TO_RUN = {
    name: runnable
    for name, commands in PAGES.items()
    if (runnable := [command for command in commands if re.match(RUN, command)])
}


def shell(line):
    command = ["bash", "-eo", "pipefail", "-c", line]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.fixture
def host(tmp_path, cloud, monkeypatch):
    """A scratch folder that stands for a host's root, and is the working directory."""
    for folder in ("etc/broker", "etc/prometheus", "srv/salt", "var/backups", "var/lib/broker"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "etc/salt/pki/master/minions").mkdir(parents=True)
    (tmp_path / "etc/broker/broker.toml").write_text(SETTINGS)
    # curl alone would call a refusal a success.
    (tmp_path / ".curlrc").write_text("fail-with-body\nnoproxy = *\n")
    variables = {
        **WITH_BROKER_ON_PATH,
        "CURL_HOME": str(tmp_path),
        "BROKER_COMPUTE": json.dumps({"endpoint": cloud.url, **QUICK}),
        "BROKER_PORT": str(free_port()),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_every_command_is_run_or_has_a_reason_not_to_be():
    known = "|".join([RUN, *NOT_RUN])
    assert [line for page in PAGES.values() for line in page if not re.match(known, line)] == []


@pytest.mark.parametrize("page", TO_RUN)
def test_a_pages_commands_work(page, host, cloud, boot, start_broker, request, monkeypatch):
    account = f"minion@{PROJECT}.iam.gserviceaccount.com"
    web = boot("web-1", attributes={KEY: new_key(), STATUS: "ready"}, service_account=account)
    old = boot("old", attributes={KEY: new_key()}, service_account=account, age_seconds=86_400)
    port, pki = int(os.environ["BROKER_PORT"]), host / "etc/salt/pki/master"
    if page != "README.md":  # which does without the file
        (host / "broker.toml").write_text(SETTINGS)

    if not any(line.startswith("broker serve") for line in TO_RUN[page]):
        broker = start_broker(port=port, webhooks={"allow_networks": ["127.0.0.0/8"]})
        monkeypatch.setenv("BROKER_URL", broker.url)
        monkeypatch.setenv("BROKER_TOKEN", broker.token)
        broker.await_key(web, "approved")
        held = broker.await_key(old, "held")
        (pki / "minions" / held["minion_id"]).write_text(held["public_key"])

    def new_database():
        return request.getfixturevalue("postgres").new_database()

    def rotate():
        cloud.publish(web, KEY, new_key())
        return broker.await_key(web, "held")["fingerprint"]

    def relabel():
        cloud.relabel(web, {**LABELS, "role": "db"})
        eventually(lambda: "role" in broker.instance(web)["labels"])
        return "approve web-1 --yes"

    stand_ins = {
        r"approve db-1": lambda _: relabel(),
        r"/(etc|srv|var)/": lambda found: f"{host}{found[0]}",
        r"127\.0\.0\.1:8080": f"127.0.0.1:{port}",
        r"https://hooks\.example\.com": f"http://127.0.0.1:{free_port()}",
        r"postgresql://broker@db\.internal/\w+": lambda _: new_database(),
        r"backup\.db": f"$(ls {host}/var/backups/*.db)",
        r"76:ca:13:…": lambda _: rotate(),
        r"^docker compose exec broker ": lambda _: f"BROKER_DATABASE={new_database()} ",
    }
    with ExitStack() as serving:
        for line in TO_RUN[page]:
            for example, real in stand_ins.items():
                line = re.sub(example, real, line)
            if line.startswith("broker serve"):
                serving.enter_context(background(["bash", "-c", line])).until("serving")
                Broker(port=port).await_key(web, "approved")
            elif line.startswith("export "):
                for variable in shell(f"{line}\nenv | grep ^BROKER_").splitlines():
                    monkeypatch.setenv(*variable.split("=", 1))
            elif line.startswith(ASK_FIRST):
                with on_terminal(*shlex.split(line)[1:]) as terminal:
                    terminal.until(r"key\? \[y/N\]")
                    terminal.type("y\n")
                    assert terminal.process.wait(60) == 0, terminal.read()
            else:
                shell(line)
