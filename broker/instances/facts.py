"""What the pollers learn about a VM: Compute's facts, and the guest's attributes."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from broker.model import Flag


@dataclass(frozen=True, slots=True)
class Facts:
    """What Compute says about a VM. The guest has no say in any of it."""

    project: str
    zone: str
    instance_id: str
    name: str
    status: str
    etag: str
    labels: dict[str, str]
    created_at: datetime
    started_at: datetime
    service_account: str | None
    attributes_enabled: bool | None
    group: str | None
    template: str | None
    container_image: str | None
    internal_ip: str | None
    external_ip: str | None
    # Only if whoever created the VM chose one.
    hostname: str | None
    disks: list[dict[str, str | bool]]
    salt_master: str | None = None  # the metadata `bootstrap-salt-master`


@dataclass(frozen=True, slots=True)
class Reading:
    """What a guest says, by `namespace/key`."""

    values: Mapping[str, str]
    digest: str
    flags: frozenset[Flag] = frozenset()
