"""The little that a poller keeps in memory of each VM, to decide when to read it."""

from dataclasses import dataclass
from typing import Any, Self

from sqlalchemy import Row, select

from broker.model import is_ready
from broker.store.tables import Instance, Key
from broker.store.transaction import Snapshot


@dataclass(frozen=True, slots=True)
class Tracked:
    """Times are in seconds since the epoch, and 0 for never."""

    ref: str
    zone: str
    instance_id: str
    name: str
    status: str
    etag: str
    source: str
    selected: bool
    attributes_off: bool
    has_key: bool
    ready: bool
    started_at: float
    status_since: float
    published_at: float
    read_at: float
    read_digest: str | None
    read_fault: str | None

    @classmethod
    def of(cls, vm: Instance | Row[Any], has_key: bool) -> Self:
        return cls(
            ref=vm.ref,
            zone=vm.zone,
            instance_id=vm.instance_id,
            name=vm.name,
            status=vm.status,
            etag=vm.etag,
            source=vm.source,
            selected=vm.selected,
            attributes_off=vm.attributes_enabled is False,
            has_key=has_key,
            ready=is_ready(vm.guest_status),
            started_at=vm.started_at.timestamp(),
            status_since=vm.status_since.timestamp(),
            published_at=vm.published_at.timestamp() if vm.published_at else 0,
            read_at=vm.read_at.timestamp() if vm.read_at else 0,
            read_digest=vm.read_digest,
            read_fault=vm.read_fault,
        )


def load(db: Snapshot, project: str) -> list[Tracked]:
    query = select(Instance.__table__, Instance.keys.any(Key.pinned).label("has_key")).where(
        Instance.project == project, Instance.gone_at.is_(None)
    )
    return [Tracked.of(row, row.has_key) for row in db.session.execute(query)]
