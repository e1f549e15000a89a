"""The names that a VM's host keys stand under. All come from Compute, and none from the guest."""

import re
from typing import Any

from sqlalchemy import ColumnElement, or_

from broker.store.tables import Instance

# The columns whose values two VMs can share, as in two networks.
SHAREABLE = (Instance.hostname, Instance.internal_ip, Instance.external_ip)

_ADDRESS = re.compile(r"[0-9.]+|[0-9a-f]*:[0-9a-f:]+")
# Whoever creates a VM chooses its host name, which must not pass for another VM's name.
_HOSTNAME = re.compile(r"(?!.*\.c\..*\.internal$)([a-z0-9-]+\.)+[a-z][a-z0-9-]*")


def internal_dns(vm: Any) -> str:
    domain, _, project = vm.project.rpartition(":")
    return f"{vm.name}.{vm.zone}.c.{project}{domain and '.'}{domain}.internal"


def alias(vm: Any) -> str:
    """The name that `gcloud compute ssh` uses. No other VM ever has it."""
    return f"compute.{vm.instance_id}"


def of(vm: Any) -> list[str]:
    custom = [vm.hostname] if _HOSTNAME.fullmatch(vm.hostname or "") else []
    addresses = [ip for ip in (vm.internal_ip, vm.external_ip) if _ADDRESS.fullmatch(ip or "")]
    return [internal_dns(vm), *custom, *addresses, alias(vm)]


def might_be_called(host: str) -> ColumnElement[bool]:
    """Narrows the search. `of` has the last word."""
    return or_(
        Instance.name == host.partition(".")[0],
        Instance.instance_id == host.removeprefix("compute."),
        *(column == host for column in SHAREABLE),
    )
