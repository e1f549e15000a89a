"""Commands for SSH host keys: print them for OpenSSH, list them, and accept a change."""

import click

from broker.cli import naming, options, terminal
from broker.cli.client import Client, Record
from broker.cli.failures import Exit, Failure
from broker.cli.terminal import State

_LINES = rb"(?:[\w.:,-]+ [\w-]+ [\w+/=]+\n)*+"


@click.command("known-hosts")
@click.argument("host", required=False)
@options.fleet
def known_hosts(host: str | None, labels: tuple[str, ...], **filters: object) -> None:
    """Print the VMs' SSH host keys, as a known_hosts file.

    With a HOST, it prints that host's keys alone, or nothing if it is unknown. So it serves as
    OpenSSH's KnownHostsCommand.

    \b
    Examples:
      broker known-hosts --label role=web
      broker known-hosts web-1.europe-west1-c.c.acme-prod.internal
    """
    host = host and host.strip()
    click.echo(Client().text("/known_hosts", _LINES, host=host, label=labels, **filters), nl=False)


@click.group("host-keys", invoke_without_command=True)
@options.as_json
@click.pass_context
def host_keys(context: click.Context, as_json: bool) -> None:
    """List SSH host keys, and accept changed ones."""
    options.list_if_alone(context, list_host_keys, as_json)


@host_keys.command("list")
@options.fleet
@click.option("--changed", is_flag=True, help="Only VMs whose changed keys await an operator.")
@options.as_json
def list_host_keys(labels: tuple[str, ...], as_json: bool, **filters: object) -> None:
    """List each VM's host keys.

    \b
    Example:
      broker host-keys list --changed
    """
    if as_json:
        terminal.show_json(Client().get("/host_keys", label=labels, **filters))
        return
    terminal.table(
        ["name", "project", "zone", "state", "proven", "types", "pinned"],
        (
            [
                *(vm[field] for field in ("name", "project", "zone")),
                State(vm["state"]),
                "yes" if vm["proven"] else "no",
                list(vm["host_keys"]),
                vm["pinned_at"] and terminal.ago(vm["pinned_at"]),
            ]
            for vm in Client().each("/host_keys", label=labels, **filters)
        ),
        empty="No VM matches.",
    )


@host_keys.command()
@naming.vm
@click.option(
    "--fingerprint",
    "fingerprints",
    multiple=True,
    metavar="SHA256:...",
    help="A new key that you have checked. Repeat it for each; any other new key is refused.",
)
@options.note
@options.yes
def accept(vm: str, fingerprints: tuple[str, ...], note: str | None, yes: bool) -> None:
    """Pin a VM's changed host keys in place of the old ones.

    Any process on a VM can publish host keys, so first compare them with those on its disk.

    \b
    Example:
      broker host-keys accept bastion
    """
    client = Client()
    path = f"{naming.path(naming.find(client, vm))}/host-keys"
    found = client.get(path)
    if found["changed"] is None:
        raise Failure(Exit.FAILED, f"{found['name']} has no changed host keys to accept.")
    _compare(found)
    terminal.confirm("Pin the new host keys?", yes=yes or bool(fingerprints))
    named = [typed.strip() for typed in fingerprints or found["changed"]["fingerprints"].values()]
    client.post(f"{path}/accept", fingerprints=named, note=note)
    terminal.note(f"Pinned the new host keys of {naming.address(found)}.")


def _compare(vm: Record) -> None:
    old, new = vm["fingerprints"], vm["changed"]["fingerprints"]
    terminal.table(
        ["type", "pinned", "new"],
        ([kind, old.get(kind), new.get(kind)] for kind in sorted(old | new)),
    )
