"""Reads what any process has committed since this one last looked."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import bindparam, select

from broker.runtime import poll_requests
from broker.store.columns import Base
from broker.store.tables import Change, Head, PollRequest
from broker.store.transaction import ChangedVm, Snapshot

# A process that is further behind than this reloads everything instead of catching up.
KEPT_CHANGES = 2000

_HEAD = select(Head.change_serial, Head.revision)
_LATER = select(Change.body).where(Change.serial > bindparam("seen"))


@dataclass(slots=True)
class Changes:
    serial: int
    revision: int
    # Some changes were missed, so anything may be different.
    everything: bool = False
    # The first primary key column of each changed row, by table.
    rows: defaultdict[str, set[Any]] = field(default_factory=lambda: defaultdict(set))
    vms: list[ChangedVm] = field(default_factory=list)
    # The changed poll requests as they stand now, by id. None for one that was withdrawn.
    requests: dict[str, poll_requests.PollRequest | None] = field(default_factory=dict)

    def touch(self, table: type[Base], key: object = None) -> bool:
        """Whether the row with this key, or without one any row of the table, may have changed."""
        changed = self.rows.get(table.__tablename__, ())
        return self.everything or (bool(changed) if key is None else key in changed)


def since(db: Snapshot, seen: int | None) -> Changes | None:
    connection = db.connection
    changes = Changes(*connection.execute(_HEAD).one())
    if changes.serial == seen:
        return None
    if seen is None or not 0 < changes.serial - seen <= KEPT_CHANGES:
        changes.everything = True
        changes.requests.update(poll_requests.load(db))
        return changes
    for body in connection.scalars(_LATER, {"seen": seen}):
        changes.vms += map(ChangedVm._make, body["vms"])
        for table, keys in body["rows"].items():
            changes.rows[table].update(keys)
    if ids := list(changes.rows[PollRequest.__tablename__]):
        changes.requests.update(dict.fromkeys(ids) | poll_requests.load(db, ids=ids))
    return changes
