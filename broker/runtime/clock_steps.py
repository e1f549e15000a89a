"""Keeps the intervals that are stored in the database right when its clock is set back or forward.

Intervals in memory run on a monotonic clock. Stored ones can't, since replicas share them.
"""

import time
from datetime import timedelta

import structlog
from sqlalchemy import func, select, update

from broker.store import leases, tables
from broker.store.transaction import Transaction

# A smaller step is lost among the delays of ordinary work.
NOTICED = timedelta(seconds=2)

# The starts and ends of intervals, in the small tables.
_MOVED = (
    tables.Lease.expires_at,
    tables.SourceHealth.listed_at,
    tables.SourceHealth.listing_began_at,
    tables.Master.reported_at,
    tables.Endpoint.retry_at,
    tables.Endpoint.failing_since,
    tables.Endpoint.active_at,
    tables.Endpoint.old_secret_until,
    tables.SignIn.expires_at,
)

log = structlog.get_logger()


class ClockSteps:
    def __init__(self) -> None:
        self._offset: float | None = None

    def correct(self, tx: Transaction) -> None:
        """Call this before each renewal of leases."""
        # Leases show a step back even if no broker was running at the time.
        latest = tx.session.scalar(select(func.max(tables.Lease.expires_at))) or tx.now
        if (back := latest - leases.TERM - tx.now) > NOTICED:
            log.warning("the clock was set back", seconds=round(back.total_seconds()))
            _move_back(tx, back)
        before, self._offset = self._offset, tx.now.timestamp() - time.monotonic()
        if before is not None and (forward := timedelta(seconds=self._offset - before)) > NOTICED:
            log.warning("the clock was set forward", seconds=round(forward.total_seconds()))
            for request in tx.session.scalars(select(tables.PollRequest)):
                request.expires_at += forward


def _move_back(tx: Transaction, step: timedelta) -> None:
    for column in _MOVED:
        for row in tx.session.scalars(select(column.class_).where(column.is_not(None))).all():
            stored = getattr(row, column.key)
            written_since_the_step = tx.now - leases.TERM < stored <= tx.now
            if not written_since_the_step:
                setattr(row, column.key, stored - step)
    # There can be too many VMs to move one by one. At worst, this has a VM read once more.
    vm, just_now = tables.Instance, tx.now - timedelta(milliseconds=1)
    for stamp, latest in (
        (vm.read_at, just_now),
        (vm.status_since, tx.now),
        (vm.published_at, tx.now),
        (vm.unreadable_since, tx.now),
    ):
        tx.session.execute(update(vm).where(stamp > latest).values({stamp: latest}))
