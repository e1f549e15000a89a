"""Prints what the checks find, or the report on how Compute behaves."""

from pathlib import Path

import click

from broker.cli import options, serve, terminal
from broker.cli.failures import Exit, Failure
from broker.cli.terminal import State


@click.command()
@options.config
@serve.projects
@options.labels
@serve.service_accounts
@click.option(
    "--report",
    is_flag=True,
    help="Instead, try the behaviours that the emulator has to guess. It only reads, "
    "and prints no name or value.",
)
@options.as_json
def doctor(
    config: Path | None,
    projects: tuple[str, ...],
    labels: tuple[str, ...],
    accounts: tuple[str, ...],
    report: bool,
    as_json: bool,
) -> None:
    """Check the settings, database, credentials, permissions and VMs.

    Run it where the broker runs, and as its user. It says how to fix each fault, and what
    these settings would do to the VMs and keys that the broker has stored.

    \b
    Examples:
      broker doctor
      broker doctor --config new.toml
      broker doctor --project acme-prod --label salt=minion --report
    """
    settings = serve.load_settings(config, projects, labels, accounts)

    import asyncio

    from broker.cli import behaviours, checks

    if report:
        seen = asyncio.run(behaviours.observe(settings))
        if as_json:
            terminal.show_json({"behaviours": [each._asdict() for each in seen]})
        else:
            terminal.table(["behaviour", "seen", "emulated"], seen)
        return

    findings = asyncio.run(checks.examine(settings))
    if as_json:
        terminal.show_json({"findings": [finding._asdict() for finding in findings]})
    else:
        terminal.table([], ([State(state), what, detail] for state, what, detail in findings))
    if faults := sum(finding.state == "fault" for finding in findings):
        raise Failure(Exit.FAILED, f"Found {terminal.count(faults, 'fault')}.")
