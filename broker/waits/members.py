"""The stored VMs that a wait concerns, with only the columns that decide a wait."""

from dataclasses import dataclass, fields
from datetime import datetime

from sqlalchemy import select

from broker.runtime import queries
from broker.store.tables import Instance
from broker.store.transaction import Snapshot


@dataclass(slots=True)
class Member:
    """Each field is the column of `Instance` with that name."""

    ref: str
    project: str
    zone: str
    name: str
    instance_id: str
    minion_id: str
    status: str
    created_at: datetime
    gone_at: datetime | None
    selected: bool
    attributes_enabled: bool | None
    guest_status: str | None
    status_since: datetime
    read_at: datetime | None
    read_fault: str | None
    read_flags: list[str]
    unreadable_since: datetime | None
    proof_fault: str | None
    ready: bool
    joined_at: datetime | None
    highstate_failed: bool
    highstate_succeeded_at: datetime | None


ALL = select(*(Instance.__table__.c[column.name] for column in fields(Member)))


def load(db: Snapshot, query: queries.Query, **parameters: object) -> list[Member]:
    """Takes `ALL` with some conditions."""
    return [Member(*row) for row in db.connection.execute(query, parameters).all()]
