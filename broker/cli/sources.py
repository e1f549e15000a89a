"""Shows how each source is doing, and pauses its approvals."""

import click

from broker.cli import key_actions, options, terminal
from broker.cli.client import Client, segment
from broker.cli.terminal import State


@click.group(invoke_without_command=True, subcommand_metavar="[COMMAND]")
@options.as_json
@click.pass_context
def sources(context: click.Context, as_json: bool) -> None:
    """Show each source's health, freshness and calls spent.

    CALLS shows the last minute's calls in the project's busiest region, and that region's budget.
    A project whose sources were removed is shown for as long as it has approved keys.
    """
    if context.invoked_subcommand:
        return
    answer = Client().get("/sources")
    if as_json:
        terminal.show_json(answer)
        return
    rows, shown = [], answer["sources"] + answer["removed_projects"]
    for source in shown:
        spent = max((region["last_minute"] for region in source["calls"].values()), default=0)
        rows.append(
            [
                *(source[field] for field in ("name", "project", "labels")),
                State(source["health"]),
                source["instances"],
                terminal.ago(source["listed_at"]),
                f"{spent}/{source['calls_per_minute']}",
            ]
        )
    heads = ["name", "project", "labels", "health", "vms", "listed", "calls"]
    terminal.table(heads, rows, empty="This token sees no source.")
    for source in shown:
        if source["paused_at"]:
            when = terminal.ago(source["paused_at"])
            terminal.say(f"{source['name']}: {source['paused_by']} paused its approvals {when}.")
        for fault in source["faults"]:
            terminal.say(f"{source['name']}: {fault['detail']}")
        if source["health"] == "behind":
            terminal.say(
                f"{source['name']}: the last listing took {source['listing_seconds']:.0f} s, and "
                f"checks for deleted VMs are {source['deletion_check_lag_seconds']:.0f} s late."
            )
        if zones := source["unreachable_zones"]:
            terminal.say(f"{source['name']}: calls to Compute fail in {', '.join(zones)}.")
        if ports := source["unreadable_ports"]:
            terminal.say(
                f"{source['name']}: serial port 4 can't be read on {terminal.count(ports, 'VM')}, "
                "so their new keys are held. `broker doctor` looks for the cause."
            )


@sources.command()
@click.argument("source")
@options.note
def pause(source: str, note: str | None) -> None:
    """Hold a source's new keys instead of approving them. Revocations go on."""
    Client().post(f"/sources/{segment(source)}/pause", note=note)
    terminal.say(f"Paused {source}. Its new keys are held until `broker sources resume {source}`.")


@sources.command()
@click.argument("source")
@options.note
def resume(source: str, note: str | None) -> None:
    """Approve the keys that only the pause has held, and new ones again."""
    answer = Client().post(f"/sources/{segment(source)}/resume", note=note)
    key_actions.show_changes(answer["changes"])
    terminal.say(f"Resumed {source}.")
