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
    """
    answer = Client().get("/sources")
    if as_json:
        terminal.show_json(answer)
        return
    rows = []
    for source in answer["sources"]:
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
    for source in answer["sources"]:
        for fault in source["faults"]:
            terminal.say(f"{source['name']}: {fault['detail']}")
        if zones := source["unreachable_zones"]:
            terminal.say(f"{source['name']}: Compute can't reach {', '.join(zones)}.")
