"""Commands that show VMs: the list, one VM, and why one is not ready."""

import click

from broker.cli import naming, options, terminal
from broker.cli.client import Client, Record
from broker.cli.failures import Exit, Failure
from broker.cli.terminal import State
from broker.errors import Problem
from broker.model import Stage

SHOWN_OF_A_VALUE = 100


@click.command()
@options.fleet
@click.option(
    "--stage",
    type=options.one_of(Stage),
    metavar="STAGE",
    multiple=True,
    help=f"Only this stage. Repeatable. One of {', '.join(Stage)}.",
)
@options.as_json
def instances(labels: tuple[str, ...], as_json: bool, **filters: object) -> None:
    """List the VMs, and how far each has got.

    \b
    Examples:
      broker instances --label role=web
      broker instances --stage not_approved --stage failed
    """
    if as_json:
        terminal.show_json_list(Client().pages("/instances", label=labels, **filters), "instances")
        return
    terminal.table(
        ["name", "project", "zone", "status", "stage", "group", "read", "flags"],
        (
            [
                *(vm[field] for field in ("name", "project", "zone", "status")),
                State(vm["stage"]),
                vm["group"],
                terminal.ago(vm["read_at"]),
                vm["flags"],
            ]
            for vm in Client().each("/instances", label=labels, **filters)
        ),
        empty="No VM matches. `broker sources` shows what is watched.",
    )


@click.command()
@naming.vm
@click.argument("attribute", required=False)
@options.as_json
def get(vm: str, attribute: str | None, as_json: bool) -> None:
    """Show a VM, or print what it has published.

    VM is a name, a minion id or PROJECT/ZONE/NAME. ATTRIBUTE is NAMESPACE/KEY, or NAMESPACE/ for
    all its keys as JSON. A pipe or a file gets a value byte for byte.

    \b
    Examples:
      broker get web-1
      broker get web-1 my-namespace/my-key
    """
    found = naming.find(Client(), vm)
    if attribute is not None:
        value = _published(found, attribute.strip())
        (terminal.show_json if as_json else terminal.show_value)(value)
    elif as_json:
        terminal.show_json(found)
    else:
        _describe(found)


@click.command()
@naming.vm
@options.as_json
def why(vm: str, as_json: bool) -> None:
    """Say what keeps a VM from being ready, and how to fix it.

    VM is a name, a minion id, an IPv4 address or PROJECT/ZONE/NAME.

    \b
    Examples:
      broker why web-1
      broker why web-1.europe-west1-c.c.acme-prod.internal
    """
    parts = naming.split(vm)
    chain = Client().get("/why", name="/".join(parts) if parts else vm.strip())
    if not chain["instance"] and vm != vm.lower():  # only a minion id can have capitals
        chain = Client().get("/why", name=vm.strip().lower())
    if as_json:
        terminal.show_json(chain)
        return
    terminal.say(
        f"{naming.address(chain['instance']) if chain['instance'] else vm}: {chain['stage']}"
    )
    terminal.say()
    broken = next((link for link in chain["links"] if not link["ok"]), None)
    rows = [
        [
            State(_mark(link, is_first=link is broken, failed=chain["stage"] == Stage.FAILED)),
            link["name"].replace("_", " "),
            link["detail"],
        ]
        for link in chain["links"]
    ]
    terminal.table([], rows + [[State("warning"), "", text] for text in chain["warnings"]])
    if broken and broken["cure"]:
        terminal.say()
        terminal.say(f"Next: {broken['cure']}")


@click.command()
@naming.vm
def refresh(vm: str) -> None:
    """Have a VM read now, ahead of its turn.

    By PROJECT/ZONE/NAME, it also works for a VM that the broker has yet to list.

    \b
    Example:
      broker refresh web-1
    """
    client = Client()
    parts = naming.split(vm)
    if parts is None or parts[2].isdigit():
        parts = naming.address(naming.find(client, vm)).split("/")
    project, zone, name = parts
    client.post("/refresh", project=project, zone=zone, name=name)
    address = f"{project}/{zone}/{name}"
    if client.get("/why", name=address)["stage"] == Stage.NOT_SELECTED:
        terminal.note(f"{address} will be looked up, and read only if a source selects it by now.")
    else:
        terminal.note(f"{address} will be read shortly.")


def _mark(link: Record, *, is_first: bool, failed: bool) -> str:
    if link["ok"]:
        return "ok" if link.get("confirmed", True) else "unknown"
    if failed and link["name"] == "ready":
        return "failed"
    return "broken" if is_first else "-"


def _published(vm: Record, attribute: str) -> str | dict[str, str]:
    if vm["stale"]:
        raise Problem(409, "stale", f"{vm['name']}'s attributes may be out of date. {vm['stale']}")
    namespace, _, key = attribute.partition("/")
    if "oversized" in vm["flags"] and key not in vm["guest_attributes"].get(namespace, {}):
        raise Problem(409, "oversized", f"{vm['name']} is oversized, so {attribute} is not stored.")
    try:
        values: dict[str, str] = vm["guest_attributes"][namespace]
        return values[key] if key else values
    except KeyError:
        fix = f"To wait for it: broker wait {naming.address(vm)} --for {namespace}/{key}"
        message = f"{vm['name']} has not published {attribute}. {fix}"
        raise Failure(Exit.NOT_FOUND, message) from None


def _describe(vm: Record) -> None:
    attributes = vm.pop("guest_attributes")
    vm["stage"] = State(vm["stage"])
    vm["disks"] = [f"{disk['device_name']}({disk['type'].lower()})" for disk in vm["disks"]]
    shown = {field: value for field, value in vm.items() if value not in (None, [])}
    terminal.table([], ([field.replace("_", " "), value] for field, value in shown.items()))
    terminal.say()
    terminal.table(
        ["attribute", "value"],
        (
            [f"{namespace}/{key}", _beginning(value)]
            for namespace, values in attributes.items()
            for key, value in values.items()
        ),
        empty="It has published no attributes.",
    )


def _beginning(value: str) -> str:
    if len(value) <= SHOWN_OF_A_VALUE:
        return value
    return f"{value[:SHOWN_OF_A_VALUE]}... ({len(value.encode()):,} bytes)"
