"""The two servers: the broker, and the emulator."""

import signal
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from broker.cli import options, terminal
from broker.errors import CannotStart

if TYPE_CHECKING:
    from broker.config import Settings

PORT = click.IntRange(0, 65535)

projects = click.option(
    "--project", "projects", multiple=True, help="Watch this, in place of [[sources]]. Repeatable."
)
service_accounts = click.option(
    "--service-account",
    "accounts",
    multiple=True,
    metavar="EMAIL",
    help="Approve the keys of VMs that run as this; * is any. Repeatable.",
)


@click.command()
@options.config
@projects
@options.labels
@service_accounts
@click.option("--host", help="The address to listen on.  [default: 127.0.0.1]")
@click.option("--port", type=PORT, metavar="PORT", help="0 is any free one.  [default: 8080]")
def serve(
    config: Path | None,
    projects: tuple[str, ...],
    labels: tuple[str, ...],
    accounts: tuple[str, ...],
    **address: object,
) -> None:
    """Run the service, until SIGTERM or Ctrl-C. SIGHUP reloads its settings and certificate.

    \b
    Examples:
      broker serve --config /etc/broker/broker.toml
      broker serve --project acme-prod --label salt=minion \\
          --service-account minion@acme-prod.iam.gserviceaccount.com
    """
    # Held back until the service can act on it. By default it would end the process.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    read_settings = partial(load_settings, config, projects, labels, accounts, **address)
    settings = read_settings()

    from broker import logs, service

    logs.configure()
    service.serve(settings, read_settings=read_settings)


def load_settings(
    file: Path | None,
    projects: tuple[str, ...],
    labels: tuple[str, ...],
    accounts: tuple[str, ...],
    **given: object,
) -> Settings:
    from broker import config

    if projects or labels or accounts:
        if not (projects and labels):
            raise click.UsageError("A source needs both --project and --label.")
        wanted = dict(label.split("=", 1) for label in labels)
        given["sources"] = [
            {"project": project, "labels": wanted, "service_accounts": accounts}
            for project in projects
        ]
    return config.load(file, **{name: value for name, value in given.items() if value is not None})


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="It checks no credentials.")
@click.option("--port", type=PORT, metavar="PORT", default=9000, help="[default: 9000]")
@click.option(
    "--latency",
    type=click.FloatRange(0, 60),
    metavar="SECONDS",
    default=0,
    help="Added to each call.",
)
@click.option("--limits", is_flag=True, help="Enforce Google's quotas and rate limits.")
def emulator(host: str, port: int, latency: float, limits: bool) -> None:
    """Run a local Compute API and metadata server, with no VMs yet.

    It prints its URL, which is the broker's compute.endpoint.
    """
    stops = {signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)  # before any thread starts, so all inherit it

    from broker.emulator import GOOGLE_LIMITS, Emulator

    server = Emulator(port, host, latency=latency, **(GOOGLE_LIMITS if limits else {}))
    try:
        server.start()
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise CannotStart(f"Can't listen on {host}:{port}: {cause}. Try another --port.") from None
    terminal.say(server.url)
    terminal.note(f"{server.url}/control/openapi.json describes how to drive it. Ctrl-C stops it.")
    signal.sigwait(stops)
    server.stop()
