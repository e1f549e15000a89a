"""Ansible's dynamic inventory. It holds Compute's facts, and nothing that a guest published."""

import hashlib
import json
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import NamedTemporaryFile

import click

from broker.cli import options, terminal
from broker.cli.client import Client, Record

ADDRESSES = {"internal": "internal_ip", "external": "external_ip", "dns": "dns_name"}
FACTS = ("project", "zone", "name", "instance_id", "source", "group", "internal_ip", "external_ip")
NAMES_SHOWN = 5


@click.command()
@click.option("--list", "_whole", is_flag=True, help="Print the inventory. This is the default.")
@click.option("--host", metavar="HOST", help="Print one host's variables.")
@options.fleet
@click.option(
    "--address",
    type=options.one_of(ADDRESSES),
    default="internal",
    show_default=True,
    help="How Ansible reaches a VM.",
)
def inventory(
    _whole: bool, host: str | None, address: str, labels: tuple[str, ...], **filters: object
) -> None:
    """Print the ready VMs as a dynamic inventory for Ansible.

    Ansible then connects with strict checking, and trusts only the broker's host keys. They are
    saved in a file under ~/.cache/bootstrap-broker.

    \b
    Example:
      broker inventory --list --project acme-prod
    """
    query = {"ready": True, "label": labels, **filters}
    vms = list(Client().each("/host_keys", **query))
    file = _save_known_hosts(vms, query)
    variables = {vm["dns_name"]: _variables(vm, ADDRESSES[address], file) for vm in vms}
    if host is not None:
        terminal.show_json(variables.get(host, {}))
        return
    groups = defaultdict(list)
    for vm in vms:
        for group in set(_groups(vm)):
            groups[group].append(vm["dns_name"])
    hosts = {group: {"hosts": members} for group, members in sorted(groups.items())}
    terminal.show_json({**hosts, "_meta": {"hostvars": variables}})
    _warn(vms, "host_keys", "with no host keys, which Ansible will refuse")
    _warn(vms, ADDRESSES[address], f"with no {address} address, which Ansible will try by name")


def _groups(vm: Record) -> Iterator[str]:
    names = [f"{field}_{vm[field]}" for field in ("source", "zone", "group") if vm[field]]
    names += [f"label_{key}_{value}" for key, value in _labels(vm).items()]
    return (re.sub(r"\W", "_", name) for name in names)


def _variables(vm: Record, address_field: str, known_hosts: Path) -> Record:
    settings = {
        "ControlMaster": "auto",
        "ControlPersist": "60s",
        "StrictHostKeyChecking": "yes",
        "HostKeyAlias": vm["alias"],
        "UserKnownHostsFile": json.dumps(str(known_hosts).replace("%", "%%"), ensure_ascii=False),
        "GlobalKnownHostsFile": os.devnull,
        "UpdateHostKeys": "no",
    }
    return {
        "ansible_host": vm[address_field] or vm["dns_name"],
        # ssh obeys the first value of an option, and Ansible puts these first. So they hold even
        # with `host_key_checking = False`, and `ansible_ssh_common_args` is left to the user.
        "ansible_ssh_args": shlex.join(["-C", *(f"-o{k}={v}" for k, v in settings.items())]),
        # By default, two VMs with one address would share a connection, whose key is checked once.
        "ansible_control_path": f"%(directory)s/{vm['instance_id']}-%%r-%%p",
        "bootstrap": {**{fact: vm[fact] for fact in FACTS}, "labels": _labels(vm)},
    }


def _labels(vm: Record) -> dict[str, str]:
    """Ansible runs any template in a variable, so this doesn't rely on Compute to refuse one."""
    return {k: v for k, v in vm["labels"].items() if re.fullmatch(r"[\w-]+", k + v)}


def _save_known_hosts(vms: Sequence[Record], query: Record) -> Path:
    """Each inventory has a file of its own, since several can be in use at once."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "bootstrap-broker")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    asked = [os.environ.get("BROKER_URL"), query, sorted({vm["project"] for vm in vms})]
    digest = hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()
    with NamedTemporaryFile("w", dir=folder, delete=False) as new:
        new.writelines(f"{vm['alias']} {key}\n" for vm in vms for key in vm["host_keys"].values())
    return Path(new.name).replace(folder.absolute() / f"known_hosts-{digest[:16]}")


def _warn(vms: Sequence[Record], field: str, what: str) -> None:
    if names := [vm["name"] for vm in vms if not vm[field]]:
        shown = ", ".join(names[:NAMES_SHOWN]) + (" and more" if names[NAMES_SHOWN:] else "")
        terminal.note(f"{terminal.count(len(names), 'VM')} {what}: {shown}.")
