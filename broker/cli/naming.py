"""Works out which VM a person means by a bare name, a minion id or PROJECT/ZONE/NAME."""

import re
from collections.abc import Collection
from contextlib import suppress

import click

from broker.cli.client import Client, Record, segment
from broker.cli.failures import Exit, Failure
from broker.errors import Problem
from broker.model import MINION_ID_PATTERN, NAME_PATTERN


def address(vm: Record) -> str:
    return f"{vm['project']}/{vm['zone']}/{vm['name']}"


def path(vm: Record) -> str:
    """Uses the instance id, so that a newer VM of the same name is never affected."""
    return f"/instances/{vm['project']}/{vm['zone']}/{vm['instance_id']}"


def split(typed: str) -> list[str] | None:
    """The project, the zone and the name or instance id, unless it is a bare name or minion id."""
    parts = [part.strip().lower() for part in typed.split("/")]
    if len(parts) == 3 and all(parts):
        return parts
    if not re.fullmatch(MINION_ID_PATTERN, typed.strip()):
        message = f"{typed!r} is not a VM's name, a minion id or PROJECT/ZONE/NAME."
        raise Failure(Exit.USAGE, message)
    return None


def called(client: Client, listing: str, typed: str, **filters: object) -> list[Record]:
    """The `instances` or `keys` with this name or minion id."""
    word = typed.strip()
    found: list[Record] = client.get(f"/{listing}", minion_id=word, **filters)[listing]
    if re.fullmatch(NAME_PATTERN, name := word.lower()):
        named = client.get(f"/{listing}", name=name, **filters)[listing]
        found += [record for record in named if record not in found]
    return found


def require_one(typed: str, found: Collection[Record]) -> None:
    if len(candidates := sorted(set(map(address, found)))) > 1:
        message = f"Several VMs answer to {typed}. Name one of: {', '.join(candidates)}."
        raise Failure(Exit.USAGE, message)


def find(client: Client, typed: str) -> Record:
    if parts := split(typed):
        return client.get("/instances/" + "/".join(map(segment, parts)))
    found = called(client, "instances", typed)
    # Of several VMs with one minion id, the minion is the one whose key is approved.
    if len(found) > 1 and (approved := client.get("/keys", minion_id=typed.strip())["keys"]):
        found = [vm for vm in found if address(vm) == address(approved[0])] or found
    require_one(typed, found)
    if not found:
        message = f"No VM called {typed} is known. `broker why {typed}` says more."
        raise Failure(Exit.NOT_FOUND, message)
    # Until its deletion is confirmed, a VM can share its name with its successor.
    return max(found, key=lambda vm: vm["created_at"])


def complete(_: click.Context, __: click.Parameter, typed: str) -> list[str]:
    with suppress(Failure, Problem):
        known = Client().get("/instances", paged=True)["instances"]
        words = {word for vm in known for word in (vm["name"], address(vm))}
        return sorted(word for word in words if word.startswith(typed))
    return []


vm = click.argument("vm", shell_complete=complete)
optional_vm = click.argument("vm", required=False, shell_complete=complete)
