"""Records when the broker couldn't poll. That time doesn't count towards `too_late`."""

from datetime import datetime, timedelta

from sqlalchemy import select, update

from broker.store.tables import Instance, Outage, SourceHealth
from broker.store.transaction import Snapshot, Transaction

# Stands for an unreachable place whose name we can't make out.
ANYWHERE = "*"


def places(zone: str) -> list[str]:
    """The unreachable places that include a zone."""
    return [zone, zone.rpartition("-")[0], ANYWHERE]


def add(tx: Transaction, source: str, extent: str, began_at: datetime) -> None:
    tx.session.merge(Outage(source=source, extent=extent, began_at=began_at, ended_at=tx.now))


def end_by_now(tx: Transaction, source: str) -> None:
    """Once a clock is set back, an outage that it recorded would excuse time yet to come."""
    ahead = update(Outage).where(Outage.source == source, Outage.ended_at > tx.now)
    tx.session.execute(ahead.values(ended_at=tx.now))


def is_gap(db: Snapshot, listed_at: datetime, until: datetime) -> bool:
    """Whether more time passed without a listing than a working broker would let pass."""
    return until - listed_at > timedelta(seconds=2 * db.settings.compute.list_seconds)


def watched_age(db: Snapshot, vm: Instance) -> float:
    """The seconds since a VM's creation, less those in which it couldn't be polled."""
    query = select(Outage.began_at, Outage.ended_at).where(
        Outage.source == vm.source,
        Outage.extent.in_(["", vm.ref, *places(vm.zone)]),
        Outage.ended_at > vm.created_at,
    )
    outages = [(began, min(ended, db.now)) for began, ended in db.session.execute(query)]
    health = db.session.get(SourceHealth, vm.source)
    # One may still be going on. A listing that is slow, but began on time, is none.
    if (
        health
        and health.listed_at
        and (
            is_gap(db, health.listed_at, health.listing_began_at or db.now)
            or set(health.unreachable) & set(places(vm.zone))
        )
    ):
        outages.append((health.listed_at, db.now))

    age, counted_until = db.now - vm.created_at, vm.created_at
    for began, ended in sorted(outages):
        age -= max(ended - max(began, counted_until), timedelta())
        counted_until = max(counted_until, ended)
    return age.total_seconds()
