"""The real service on an emulated fleet, and a short tour of it."""

import os
import shlex
import shutil
import signal
import socket
import sys
import threading
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import click

from broker.cli import serve, terminal
from broker.events.types import EventType
from broker.model import Scope

if TYPE_CHECKING:
    import httpx

    from broker.config import Settings
    from broker.emulator import Control

DEFAULT_PORT = 8080
MASTER = "emulated-master"

_TOUR = """\
The broker is watching an emulated fleet that boots, fails and churns. Nothing reaches Google.

  Dashboard  {url}{link}
             (signs you in once; after that, use the token below)
  API        {url}/docs

In another terminal:

  export BROKER_URL={url} BROKER_TOKEN={token}{path}

See the fleet, and read what a VM published:

  broker instances
  broker get {demo.HEALTHY.name} {demo.GREETING}

Find out why a VM is stuck, and let it in:

  broker why {demo.TOO_LATE.name}
  broker keys approve {demo.TOO_LATE.name} --yes

See a forged key being held, since root never vouched for it:

  broker why {demo.KEY_FORGED.name}

See the `facts` that a master would serve as this VM's pillar, which no minion can forge:

  broker keys list {demo.MANY_DISKS.name} --json

Wait for a whole group, as Terraform would:

  broker wait --project {demo.PROD} --group {demo.STEADY_GROUP} --count {demo.STEADY_SIZE}

Publish a value as a guest does, and wait for it:

  curl -X PUT --data 1.2.3 -H 'Metadata-Flavor: Google' {guest}/app/version
  broker wait {demo.HEALTHY.name} --for app/version

Get SSH host keys for OpenSSH and Ansible, and see {demo.HOST_KEY_SWAPPED.name} change its own:

  broker known-hosts {demo.HEALTHY.name}
  broker inventory --list --label role=db
  broker host-keys list --project {demo.PROD}

Watch VMs come and go:

  broker events --follow

No Salt runs here: "{MASTER}" makes up a join and a highstate for each approved key.
Ctrl-C stops the demo, and nothing is kept."""


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=serve.PORT, metavar="PORT", help="[default: 8080, or a free one if it is taken]"
)
def demo(host: str, port: int | None) -> None:
    """Try the broker on an emulated fleet, with no Google account."""
    terminal.note("Starting the demo...")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that an early stop cleans up
    # These are meant for a real broker, and would point this one at its database or its projects.
    for variable in [name for name in os.environ if name.upper().startswith("BROKER_")]:
        del os.environ[variable]

    import logging

    from broker import config, logs, service
    from broker.emulator import Control, Emulator
    from broker.emulator import demo as fleet

    logs.configure(logging.WARNING)
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(prefix="broker-demo-"))
        emulator = stack.enter_context(Emulator())
        cloud = stack.enter_context(Control(emulator.url))
        stack.enter_context(fleet.DemoFleet(cloud))
        settings = config.Settings.model_validate(
            {
                "database": f"sqlite:///{folder}/broker.db",
                "host": host,
                "port": _free_port(host) if port is None else port,
                "compute": {"endpoint": emulator.url, **fleet.COMPUTE},
                "sources": fleet.SOURCES,
            }
        )
        token, link = _admit_visitor(settings)

        def on_ready(url: str) -> None:
            url = url.replace("//0.0.0.0:", "//127.0.0.1:")
            threading.Thread(target=play_master, args=[url, token], daemon=True).start()
            threading.Thread(target=_greet, args=[url, token, link, cloud], daemon=True).start()

        service.serve(settings, on_ready)


def _free_port(host: str) -> int:
    try:
        socket.create_server((host, DEFAULT_PORT)).close()
    except OSError:
        return 0
    return DEFAULT_PORT


def _admit_visitor(settings: Settings) -> tuple[str, str]:
    from broker.auth import sessions, tokens
    from broker.store.database import Database

    with Database(settings) as database, database.write() as tx:
        token = tokens.create(tx, tokens.OWNER, tokens.NewToken(name="demo", scope=Scope.ADMIN))
        return token, sessions.one_time_link(tx, token)


def _api(url: str, token: str) -> httpx.Client:
    import httpx

    headers = {"Authorization": f"Bearer {token}"}
    return httpx.Client(base_url=f"{url}/v1", headers=headers, timeout=90, trust_env=False)


def play_master(url: str, token: str) -> None:
    """Without a master's reports, no VM would get past the stage `not_installed`."""
    import httpx

    from broker.salt.engine.common import VERSION

    wanted = {"wait": 20, "types": [EventType.KEY_APPROVED, EventType.KEY_REVOKED]}
    report = {"revision": 0, "salt_version": "emulated", "engine_version": VERSION}
    events: list[dict[str, Any]] = []
    with _api(url, token) as api, suppress(httpx.HTTPError):  # the demo is stopping
        while True:
            api.put(f"/masters/{MASTER}", json=report)
            if joins := [_joined(e["data"]) for e in events if e["type"] == EventType.KEY_APPROVED]:
                api.post(f"/masters/{MASTER}/minions", json={"minions": joins})
            feed = api.get("/events", params={"after": report["revision"], **wanted})  # type: ignore[dict-item]
            batch = feed.raise_for_status().json()
            report["revision"], events = batch["revision"], batch["events"]


def _joined(key: dict[str, Any]) -> dict[str, Any]:
    from broker.emulator import demo

    now = datetime.now(UTC)
    failed = ["nginx-config"] if key["name"] == demo.HIGHSTATE_FAILS.name else []
    counts = {"succeeded": 42, "changed": 17, "failed": len(failed), "failed_states": failed}
    highstate = {"jid": f"{now:%Y%m%d%H%M%S%f}", "at": now.isoformat(), "ok": not failed, **counts}
    minion = {field: key[field] for field in ("project", "zone", "instance_id", "fingerprint")}
    return {**minion, "joined_at": now.isoformat(), "highstates": [highstate]}


def _greet(url: str, token: str, link: str, cloud: Control) -> None:
    """Waits for the tour's VMs to publish, so that each command works as soon as it is shown."""
    import httpx

    from broker.emulator import demo

    with _api(url, token) as api, suppress(httpx.TransportError):
        held = [(place, "salt/minion-pub") for place in (demo.TOO_LATE, demo.KEY_FORGED)]
        for place, what in [(demo.HEALTHY, "ready"), (demo.MANY_DISKS, "key"), *held]:
            api.get("/wait", params={"for": what, "timeout": 60, **place._asdict()})
        metadata = f"http://{cloud.get(*demo.HEALTHY).metadata_host}/computeMetadata/v1"
        guest = f"{metadata}/instance/guest-attributes"
        click.echo(
            _TOUR.format(
                url=url, token=token, link=link, guest=guest, path=_path(), demo=demo, MASTER=MASTER
            )
        )


def _path() -> str:
    """After `make demo`, the command is in a .venv that is not on the user's PATH."""
    command = Path(sys.argv[0]).absolute()
    in_a_venv = (command.parent.parent / "pyvenv.cfg").exists()  # another shell may not activate it
    if shutil.which("broker") == str(command) and not in_a_venv:
        return ""
    return f'\n  export PATH={shlex.quote(str(command.parent))}:"$PATH"'
