"""Prints the event feed."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import click

from broker.cli import naming, options, terminal
from broker.cli.client import Client, Record
from broker.cli.failures import Exit, Failure
from broker.errors import Problem
from broker.events.types import EventType

HOLD_SECONDS = 25  # proxies often cut a request at 30
RETRY_SECONDS = 1

types = click.option(
    "--type",
    "types",
    type=options.one_of(EventType),
    metavar="TYPE",
    multiple=True,
    help=f"Only this type. Repeatable. One of {', '.join(EventType)}.",
)


def _moment(typed: str) -> str:
    """A time, a date, or how long ago."""
    text = typed.strip()
    try:
        if text[-1:].lower() in ("s", "m", "h", "d"):
            return (datetime.now(UTC) - timedelta(seconds=options.duration(text))).isoformat()
        return datetime.fromisoformat(text.upper()).isoformat()
    except ValueError, OverflowError:
        raise ValueError(f"{typed!r} is not a time such as 2h, 30d or 2027-01-02T10:00.") from None


@click.command()
@click.option("--follow", "-f", is_flag=True, help="Print new events as they come, until Ctrl-C.")
@click.option(
    "--after",
    type=click.IntRange(0),
    metavar="REVISION",
    help="Start after this one.  [default: the oldest kept; with --follow, the newest]",
)
@types
@options.sources
@click.option("--name", help="Only the VMs of this name, deleted ones too.")
@click.option("--minion-id", help="Only the VMs with this minion id.")
@click.option("--instance-id", help="Only this very VM.")
@click.option("--actor", help="Only what this token or e-mail address did.")
@click.option(
    "--since", type=_moment, metavar="TIME", help="Such as 2h or 2027-01-02T10:00, in UTC."
)
@click.option("--until", type=_moment, metavar="TIME", help="Only before this time.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines: one object a line.")
def events(
    follow: bool, after: int | None, sources: tuple[str, ...], as_json: bool, **filters: object
) -> None:
    """Print what has happened, oldest first.

    \b
    Examples:
      broker events --type key.held
      broker events --name web-1 --since 7d
      broker events --actor alice --json > alice.jsonl
      broker events --follow
    """
    client = Client()
    if follow and after is None and not filters["since"]:
        after = client.get("/instances", limit=1)["revision"]
        terminal.note(f"Following the events after revision {after}.")
    for event in _feed(client, {"after": after, "source": sources, **filters}, follow):
        if as_json:
            terminal.show_json(event, indent=None)
        else:
            when = f"{event['timestamp'][:19]}Z"
            terminal.say(f"{event['revision']:>6}  {when}  {event['type']:<19}  {_summary(event)}")


def _feed(client: Client, query: Record, follow: bool) -> Iterator[Record]:
    batch = client.get("/events", **query)
    while batch["events"] or follow:
        yield from batch["events"]
        query["after"] = batch["revision"]
        batch = _outlast_restarts(client, query) if follow else client.get("/events", **query)


def _outlast_restarts(client: Client, query: Record) -> Record:
    warned = False
    while True:
        try:
            return client.call("GET", "/events", query | {"wait": HOLD_SECONDS}, hold=HOLD_SECONDS)
        except (Failure, Problem) as error:
            if (error.exit if isinstance(error, Failure) else Exit.of(error)) != Exit.UNREACHABLE:
                raise
            if not warned:
                terminal.note(f"{error} Trying again; no event will be missed.")
            warned = True
            time.sleep(RETRY_SECONDS)


def _summary(event: Record) -> str:
    data = event["data"]
    words = [naming.address(data) if "instance_id" in data else data.get("source", data["project"])]
    match event["type"].partition(".")[0]:
        case "instance":
            words.append(data.get("status", ""))
        case "attribute":
            words.append(f"{data['namespace']}/{data['key']}")
        case "key":
            revoked = event["type"] == EventType.KEY_REVOKED
            words += [*data["reasons"], data["revoked_because"] if revoked else ""]
        case "zone":
            words += [data["zone"], data["detail"]]
        case "source":
            words += [fault["detail"] for fault in data["faults"]]
        case "token":
            words = [data["name"], data["scope"]]
        case "webhook":
            words = [data["id"], data["change"], *data.get("changed", ())]
        case "database":
            words = [f"What happened after revision {data['last_revision']} is lost."]
    if event["actor"]:
        words.append(f"by {event['actor']}")
    if event.get("note"):
        words.append(f"({event['note']})")
    return "  ".join(filter(None, words))
