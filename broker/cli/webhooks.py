"""Commands that manage webhook endpoints."""

import click

from broker.cli import events, options, terminal
from broker.cli.client import Client, Record, segment
from broker.cli.failures import Exit, Failure
from broker.cli.terminal import State
from broker.events.types import EventType

_endpoint = click.argument("endpoint", metavar="ID", type=lambda typed: segment(typed.strip()))
_projects = click.option(
    "--project", "projects", multiple=True, help="Only this project. Repeatable."
)
_description = click.option("--description", help="What it is for.")


@click.group(invoke_without_command=True, subcommand_metavar="[COMMAND]")
@options.as_json
@click.pass_context
def webhooks(context: click.Context, as_json: bool) -> None:
    """Send signed events to your own services.

    Alone, it lists the endpoints. All of this needs the scope admin.
    """
    options.list_if_alone(context, list_endpoints, as_json)


@webhooks.command("list")
@click.option(
    "--type", type=options.one_of(EventType), metavar="TYPE", help="Only those that get this type."
)
@click.option("--source", help="Only those that get this source's events.")
@options.as_json
def list_endpoints(as_json: bool, **filters: object) -> None:
    """List the endpoints, and how far each lags."""
    answer = Client().get("/webhooks", **filters)
    if as_json:
        terminal.show_json(answer)
    else:
        _show(answer["webhooks"])


@webhooks.command()
@click.argument("url")
@events.types
@options.sources
@_projects
@_description
@options.note
@options.as_json
def create(url: str, as_json: bool, **fields: object) -> None:
    """Send events to URL from now on, and print the secret that signs them.

    \b
    Example:
      broker webhooks create https://hooks.example.com/broker --type key.held
    """
    chosen = {name: value for name, value in fields.items() if value}
    created = Client().post("/webhooks", url=url.strip(), **chosen)
    _show_secret(created, f"Created {created['id']}. Its secret is shown this once.", as_json)


@webhooks.command()
@_endpoint
@click.option("--url", help="Send the events here from now on.")
@events.types
@options.sources
@_projects
@click.option(
    "--all",
    "unfiltered",
    type=options.one_of(["types", "sources", "projects"]),
    multiple=True,
    help="Drop this filter. Repeatable.",
)
@_description
@options.note
@options.as_json
def edit(endpoint: str, unfiltered: tuple[str, ...], as_json: bool, **fields: object) -> None:
    """Change an endpoint, which keeps its place and its secret.

    A filter that you give replaces the old one. What you leave out stays as it is.

    \b
    Example:
      broker webhooks edit wh_5c1f0e7a9b3d2468 --type key.held --all sources
    """
    given = {name: value or None for name, value in fields.items() if value not in (None, ())}
    if both := sorted(given.keys() & unfiltered):
        raise click.UsageError(f"Give either --all {both[0]} or --{both[0].removesuffix('s')}.")
    changes = given | dict.fromkeys(unfiltered)
    if not changes.keys() - {"note"}:
        raise click.UsageError("Say what to change, such as --url or --type.")
    _show_one(Client().call("PATCH", f"/webhooks/{endpoint}", body=changes), as_json)


@webhooks.command()
@_endpoint
@options.note
@options.as_json
def rotate(endpoint: str, note: str | None, as_json: bool) -> None:
    """Print a new secret. For a day, events are also signed with the previous one."""
    rotated = Client().post(f"/webhooks/{endpoint}/rotate", note=note)
    _show_secret(rotated, f"The old secret signs too until {rotated['old_secret_until']}.", as_json)


@webhooks.command()
@_endpoint
@options.note
@options.as_json
def pause(endpoint: str, note: str | None, as_json: bool) -> None:
    """Stop sending, and keep the endpoint's place."""
    _show_one(Client().post(f"/webhooks/{endpoint}/pause", note=note), as_json)


@webhooks.command()
@_endpoint
@options.note
@options.as_json
def resume(endpoint: str, note: str | None, as_json: bool) -> None:
    """Go on where it stopped, or retry a failing endpoint now."""
    _show_one(Client().post(f"/webhooks/{endpoint}/resume", note=note), as_json)


@webhooks.command()
@_endpoint
@click.option("--after", type=int, required=True, metavar="REVISION", help="0 for all events.")
@options.note
@options.as_json
def replay(endpoint: str, after: int, note: str | None, as_json: bool) -> None:
    """Go on from a revision: an earlier one resends events, a later one skips them.

    \b
    Example:
      broker webhooks replay wh_5c1f0e7a9b3d2468 --after 1200
    """
    replayed = Client().post(f"/webhooks/{endpoint}/replay", after=after, note=note)
    _show_one(replayed, as_json)
    terminal.note(replayed["outcome"])


@webhooks.command()
@_endpoint
@options.note
def delete(endpoint: str, note: str | None) -> None:
    """Delete an endpoint, with its secret and its log."""
    Client().call("DELETE", f"/webhooks/{endpoint}", body={"note": note} if note else None)
    terminal.note(f"Deleted {endpoint}.")


@webhooks.command()
@_endpoint
@options.as_json
def test(endpoint: str, as_json: bool) -> None:
    """Send a test event now. It exits with 1 if the endpoint doesn't accept it."""
    attempt = Client().post(f"/webhooks/{endpoint}/test")
    if not attempt["ok"]:
        raise Failure(Exit.FAILED, f"The test event was not delivered: {attempt['error']}")
    if as_json:
        terminal.show_json(attempt)
    else:
        terminal.say(f"Delivered: {attempt['status']} in {attempt['seconds']:.2f} s.")


@webhooks.command()
@_endpoint
@click.option("--failed", is_flag=True, help="Only those that failed.")
@click.option("--limit", default=20, show_default=True, help="At most 1,000.")
@options.as_json
def attempts(endpoint: str, as_json: bool, **filters: object) -> None:
    """Show the latest attempts to deliver, newest first."""
    answer = Client().get(f"/webhooks/{endpoint}/attempts", **filters)
    if as_json:
        terminal.show_json(answer)
        return
    terminal.table(
        ["when", "result", "revision", "type", "status", "seconds", "error"],
        (
            [
                terminal.ago(attempt["at"]),
                State("ok" if attempt["ok"] else "failed"),
                *(attempt[field] for field in ("revision", "type", "status", "seconds", "error")),
            ]
            for attempt in answer["attempts"]
        ),
        empty="There are no such attempts.",
    )


def _show_one(endpoint: Record, as_json: bool) -> None:
    if as_json:
        terminal.show_json(endpoint)
    else:
        _show([endpoint])


def _show_secret(endpoint: Record, remark: str, as_json: bool) -> None:
    if as_json:
        terminal.show_json(endpoint)
    else:
        terminal.note(remark)
        terminal.say(endpoint["secret"])


def _show(endpoints: list[Record]) -> None:
    terminal.table(
        ["id", "state", "lag", "url", "types", "sources", "description"],
        (
            [
                each["id"],
                State(each["state"] if each["health"] == "ok" else each["health"]),
                each["lag"],
                each["url"],
                each["types"] or "all",
                each["sources"] or "all",
                each["description"],
            ]
            for each in endpoints
        ),
        empty="No endpoint matches. `broker webhooks create URL` adds one.",
    )
    for each in endpoints:
        if each["problem"]:
            terminal.say(f"{each['id']}: {each['problem']}")
