"""What the pollers learn about a VM: Compute's facts, and the guest's attributes."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from broker.model import Flag

PORT_UNREADABLE = "Serial port 4 can't be read."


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
    startup_script: str | None = None  # "guest" or "other", if its own metadata has one
    metadata_demands_proof: bool = False


@dataclass(frozen=True, slots=True)
class Proof:
    """What root last vouched for on serial port 4. None where the port shows no such line."""

    minion_key: str | None = None
    # Bare base64, by type.
    host_keys: Mapping[str, str] | None = None
    # Why something that the VM published is left unproven.
    fault: str | None = None

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:32]


@dataclass(frozen=True, slots=True)
class Reading:
    """What a guest says, by `namespace/key`."""

    values: Mapping[str, str]
    digest: str
    flags: frozenset[Flag] = frozenset()
    # Set if the serial port was read too.
    proof: Proof | None = None
