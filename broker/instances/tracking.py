"""The little that a poller keeps in memory of each VM, to decide when to read it."""

import sys
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

from sqlalchemy import select

from broker.instances.facts import Reading
from broker.runtime import queries
from broker.store.tables import Instance, Key
from broker.store.transaction import Snapshot


class Listed(NamedTuple):
    """All that a routine listing shows of a VM. While it stays the same, so do the VM's facts."""

    zone: str
    instance_id: str
    name: str
    status: str
    etag: str


@dataclass(frozen=True, slots=True)
class Tracked:
    """Columns of `Instance`, by name. Times are in seconds since the epoch, and 0 for never."""

    ref: str
    zone: str
    instance_id: str
    name: str
    status: str
    etag: str
    source: str
    selected: bool
    attributes_enabled: bool | None
    guest_status: str | None
    started_at: float
    status_since: float
    published_at: float
    read_at: float
    read_digest: str | None
    read_fault: str | None
    has_key: bool
    salt_master: str | None = None
    proof_demanded: bool = False
    proof_digest: str | None = None
    proof_fault: str | None = None

    @property
    def listed(self) -> Listed:
        return Listed(self.zone, self.instance_id, self.name, self.status, self.etag)

    @property
    def unread(self) -> bool:
        """Whether it has not been read since it last started or stopped."""
        return self.read_at < self.status_since

    def differs_from(self, reading: Reading) -> bool:
        proof_digest = reading.proof.digest if reading.proof else self.proof_digest
        return (reading.digest, proof_digest) != (self.read_digest, self.proof_digest)

    @classmethod
    def of(cls, vm: Any, has_key: bool) -> Self:
        """Takes any row that has these columns of `Instance`."""
        values = {name: getattr(vm, name) for name in _COLUMNS}
        values.update({name: values[name].timestamp() if values[name] else 0 for name in _TIMES})
        values.update({name: sys.intern(values[name]) for name in _REPEATED})
        return cls(**values, has_key=has_key)


_COLUMNS = [field.name for field in fields(Tracked) if field.name != "has_key"]
_TIMES = [field.name for field in fields(Tracked) if field.type is float]
# Thousands of VMs have the same value, and each listing compares them all.
_REPEATED = ("zone", "status", "source")


def load(db: Snapshot, project: str) -> list[Tracked]:
    columns = (getattr(Instance, name) for name in _COLUMNS)
    query = select(*columns, Instance.keys.any(Key.pinned).label("has_key")).where(
        Instance.project == project, Instance.gone_at.is_(None)
    )
    rows = queries.records(db, query.order_by(Instance.started_at))
    return [Tracked.of(row, row.has_key) for row in rows]
