"""Waits for one VM or a fleet, filling in the project and zone that a person left out."""

import math
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import datetime

import click

from broker.cli import naming, options, terminal
from broker.cli.client import Client, Record
from broker.cli.failures import Exit, Failure
from broker.errors import Problem
from broker.model import NAME_PATTERN

DEFAULT_TIMEOUT = "300"
PAUSE_SECONDS = 1
LEAST_SECONDS = 1


@click.command()
@naming.optional_vm
@click.option(
    "--for",
    "what",
    default="ready",
    show_default=True,
    help="key, joined, ready, highstate, host_keys, NAMESPACE/KEY or NAMESPACE/.",
)
@click.option("--equals", help="The value that NAMESPACE/KEY must have.")
@click.option("--instance-id", help="Only the VM with this id, never another of its name.")
@click.option("--count", type=int, help="Wait for at least this many VMs, in place of one VM.")
@click.option("--max-failed", type=int, help="Give up once more than so many of them have failed.")
@options.project
@options.zone
@options.labels
@options.group
@options.template
@click.option("--timeout", default=DEFAULT_TIMEOUT, help="Such as 90s; at most 1h.  [default: 5m]")
@click.option("--until", metavar="TIMESTAMP", help="Give up at this time, if that is sooner.")
@click.option(
    "--include",
    type=click.Choice(["attributes", "facts"]),
    multiple=True,
    help="Add these to the JSON. Facts are addresses, labels, group and template.",
)
@options.as_json
def wait(
    vm: str | None, what: str, labels: tuple[str, ...], as_json: bool, **given: object
) -> None:
    """Wait until a VM or a fleet has something, and print it.

    It exits with 4 if the time runs out, and with 5 if waiting can't help.

    \b
    Examples:
      broker wait web-1
      broker wait web-1 --for key --timeout 2m
      broker wait --project acme-prod --group frontend --count 3
    """
    query: Record = {"for": what.strip(), "label": labels, **given}
    if vm is not None:
        query |= place(vm)
    client = Client()
    with _progress(client, query) if sys.stderr.isatty() else nullcontext():
        ready = hold(client, query)
    if as_json:
        terminal.show_json(ready)
    elif "value" in ready:
        terminal.show_value(ready["value"])
    else:
        rows = ([each["name"], each["zone"], each["value"]] for each in ready["instances"])
        terminal.table(["name", "zone", "value"], rows, empty="No VM was needed.")


def place(vm: str) -> dict[str, str]:
    """The parameters for a VM as a person names it."""
    parts = naming.split(vm)
    return (
        dict(zip(("project", "zone", "name"), parts, strict=True))
        if parts
        else {"name": vm.strip()}
    )


def hold(client: Client, query: Record) -> Record:
    """Takes the parameters of /v1/wait, and adds the project and zone to them."""
    if (query.get("name") is None) == (query.get("count") is None):
        raise Failure(Exit.USAGE, "Give either a VM's name, or a count for a fleet.")
    began, timeout = time.monotonic(), _timeout(query)
    deadline = began + min(timeout, _seconds_until(query))

    def left() -> float:
        """The time limit for the command's own steps: looking up a name, and retrying."""
        return max(0, deadline - time.monotonic())

    if not _locate(client, query):
        _await_listing(client, query, left)
    restarting = False
    while True:
        # The broker applies `until` itself. A timeout of 0 would have it answer from memory,
        # perhaps with the value of a deleted VM that had the name.
        seconds = max(began + timeout - time.monotonic(), min(timeout, LEAST_SECONDS))
        try:
            return client.call("GET", "/wait", query | {"timeout": seconds}, hold=seconds)
        except Problem as problem:
            if problem.status != 503 or not left():
                raise
            restarting = True
        except Failure as failure:
            if not (restarting and failure.exit is Exit.UNREACHABLE and left()):
                raise
        time.sleep(min(PAUSE_SECONDS, left()))


def _timeout(query: Record) -> float:
    try:
        seconds = options.duration(query.get("timeout", DEFAULT_TIMEOUT))
    except ValueError as error:
        raise Failure(Exit.USAGE, f"timeout: {error}") from None
    if seconds > 3600:
        raise Failure(Exit.USAGE, "timeout: a wait lasts at most 1h.")
    return seconds


def _seconds_until(query: Record) -> float:
    if query.get("until") is None:
        return math.inf
    try:
        until = datetime.fromisoformat(query["until"])
        return (until - datetime.now().astimezone()).total_seconds()
    except ValueError, TypeError:
        message = "until: expected a time with its zone, such as 2027-01-02T10:00:00Z."
        raise Failure(Exit.USAGE, message) from None


def _locate(client: Client, query: Record) -> bool:
    """False while only a listing can tell where the VM is."""
    if name := query.get("name"):
        where = {part: query.get(part) for part in ("project", "zone")}
        if all(where.values()) and name.isdigit():
            query |= {
                "instance_id": name,
                "name": naming.find(client, naming.address(query))["name"],
            }
        elif not (all(where.values()) and re.fullmatch(NAME_PATTERN, name)):
            found = naming.called(client, "instances", name, **where)
            found = [vm for vm in found if vm["instance_id"] == query.get("instance_id")] or found
            naming.require_one(name, found)
            if found:
                query |= {part: found[0][part] for part in ("project", "zone", "name")}
            elif not (where["zone"] and re.fullmatch(NAME_PATTERN, name)):
                return False
    if not query.get("project"):
        projects = sorted({source["project"] for source in client.get("/sources")["sources"]})
        if len(projects) == 1:
            query["project"] = projects[0]
        elif not name:
            raise Failure(Exit.USAGE, f"Name the fleet's project, one of: {', '.join(projects)}.")
    return bool(query.get("project"))


def _await_listing(client: Client, query: Record, left: Callable[[], float]) -> None:
    # Send the query with a made-up VM, so that a malformed one is refused now, not at the timeout.
    made_up = {"project": query.get("project") or "none", "zone": "none", "name": "none"}
    try:
        client.get("/wait", **query | made_up | {"timeout": 0})
    except Problem as problem:
        if problem.status == 422 or (problem.status == 404 and query.get("project")):
            raise
    while left():
        time.sleep(min(PAUSE_SECONDS, left()))
        if _locate(client, query):
            return
    raise Failure(
        Exit.TIMEOUT,
        f"The time ran out, and no VM called {query['name']} is known. "
        f"`broker why {query['name']}` says more.",
    )


@contextmanager
def _progress(client: Client, query: Record) -> Iterator[None]:
    """Shows which VMs are pending, and why. With a timeout of 0, it costs no call to Compute."""
    from rich.console import Console
    from rich.text import Text

    over = threading.Event()
    heading = f"Waiting for {query['for']}."
    status = Console(stderr=True).status(Text(terminal.safe(heading)))

    def watch() -> None:
        while not over.wait(PAUSE_SECONDS):
            try:
                client.get("/wait", **query | {"timeout": 0})
            except Problem as problem:
                if problem.status == 408:
                    lacks = problem.detail.partition(". ")[2]
                    status.update(Text(terminal.safe(f"{heading} {lacks}"[:300])))
            except Failure:
                continue  # the wait itself reports it

    with status:
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            over.set()
