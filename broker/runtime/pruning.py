"""Forgets what is older than `history_days`, in steps so small that no other writer waits long.

Later decisions depend on bans, on keys that were ever approved or that an operator decided on, and
on the instances that those belong to. So these are never pruned.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import takewhile

from sqlalchemy import ColumnElement, delete, exists, func, or_, select, tuple_, update

from broker.runtime import queries
from broker.runtime.jobs import HeldLease
from broker.store.tables import (
    Attribute,
    Ban,
    Endpoint,
    EndpointState,
    Event,
    Head,
    HostKeys,
    Instance,
    Key,
    Outage,
)
from broker.store.transaction import Snapshot, Transaction

ROWS_AT_ONCE = 1000
# Each can have a thousand attributes.
INSTANCES_AT_ONCE = 50

_MATTERS = Instance.keys.any(
    or_(
        Key.approved_at.is_not(None),
        Key.decided_by.is_not(None),
        # A ban is lifted through a key that it hits.
        exists().where(Ban.digest == Key.digest, Ban.lifted_at.is_(None)),
    )
)


async def prune(lease: HeldLease) -> None:
    for step in (_drop_events, _drop_outages):
        while await lease.write(step) == ROWS_AT_ONCE:
            pass
    for refs in queries.chunks(await lease.runtime.read(_prunable), INSTANCES_AT_ONCE):
        await lease.write(_drop_instances, refs)


def oldest_cursor(db: Snapshot) -> int | None:
    """An enabled webhook still needs the events after this revision."""
    enabled = Endpoint.state == EndpointState.ENABLED
    return db.session.scalar(select(func.min(Endpoint.cursor)).where(enabled))


def _horizon(db: Snapshot) -> datetime:
    return db.now - timedelta(days=db.settings.history_days)


def _drop_events(tx: Transaction) -> int:
    """Only from the old end, so that what remains has no gap even if a clock once stepped back."""
    cursor, horizon = oldest_cursor(tx), _horizon(tx)
    oldest = tx.session.execute(
        select(Event.revision, Event.timestamp)
        .where(Event.revision <= (tx.revision if cursor is None else cursor))
        .order_by(Event.revision)
        .limit(ROWS_AT_ONCE)
    ).all()
    expired = list(takewhile(lambda event: event.timestamp < horizon, oldest))
    if expired:
        last = expired[-1].revision
        tx.session.execute(delete(Event).where(Event.revision <= last))
        tx.session.execute(update(Head).values(pruned_revision=last))
    return len(expired)


def _drop_outages(tx: Transaction) -> int:
    """One is kept for as long as it could still make a key timely."""
    patience = max((source.approve_within_seconds for source in tx.settings.sources), default=0)
    before = _horizon(tx) - timedelta(seconds=min(patience, 100 * 365 * 86_400))
    identity = (Outage.source, Outage.extent, Outage.ended_at, Outage.began_at)
    old = select(*identity).where(Outage.ended_at < before).limit(ROWS_AT_ONCE)
    return tx.connection.execute(delete(Outage).where(tuple_(*identity).in_(old))).rowcount


def _long_gone(db: Snapshot) -> ColumnElement[bool]:
    return Instance.gone_at < _horizon(db)


def _prunable(db: Snapshot) -> Sequence[str]:
    has_attributes = exists().where(Attribute.ref == Instance.ref)
    query = select(Instance.ref).where(_long_gone(db), has_attributes | ~_MATTERS)
    return db.session.scalars(query).all()


def _drop_instances(tx: Transaction, refs: Sequence[str]) -> None:
    still_gone = select(Instance.ref).where(Instance.ref.in_(refs), _long_gone(tx))
    refs = tx.session.scalars(still_gone).all()
    connection, these = tx.connection, Instance.ref.in_(refs)
    connection.execute(delete(Instance).where(these, ~_MATTERS))
    connection.execute(delete(Attribute).where(Attribute.ref.in_(refs)))
    connection.execute(delete(HostKeys).where(HostKeys.ref.in_(refs)))
    # Should one come back after all, its next read must count as a change.
    connection.execute(update(Instance).where(these).values(read_digest=None, guest_status=None))
