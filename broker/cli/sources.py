"""Shows how each source is doing."""

import click

from broker.cli import options, terminal
from broker.cli.client import Client
from broker.cli.terminal import State


@click.command()
@options.as_json
def sources(as_json: bool) -> None:
    """Show each source's health, freshness and calls spent.

    CALLS shows the last minute's calls in the project's busiest region, and that region's budget.
    A project whose sources were removed is shown for as long as it has approved keys.
    """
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
        for fault in source["faults"]:
            terminal.say(f"{source['name']}: {fault['detail']}")
        if source["health"] == "behind":
            terminal.say(
                f"{source['name']}: the last listing took {source['listing_seconds']:.0f} s, and "
                f"checks for deleted VMs are {source['deletion_check_lag_seconds']:.0f} s late."
            )
        if zones := source["unreachable_zones"]:
            terminal.say(f"{source['name']}: Compute can't reach {', '.join(zones)}.")
