"""Notices a zone whose VMs can't be listed or read, while the rest of its project works."""

from datetime import timedelta

from sqlalchemy import func, select, text

from broker.events.types import EventType
from broker.model import RUNNING
from broker.store.tables import Instance, SourceHealth
from broker.store.tables.instances import SUSPECT
from broker.store.transaction import Snapshot, Transaction

# So many VMs, or all that the zone has, must have failed since its last good read.
FAILURES_NEEDED = 3


def review(tx: Transaction, row: SourceHealth) -> None:
    """After each listing. While the whole project fails, that says it all."""
    if row.faults:
        return
    failing = dict.fromkeys(row.unreachable, "Compute can't list the VMs there.")
    failing |= _unreadable_zones(tx, row)
    for zone in sorted(failing.keys() ^ set(row.failing_zones)):
        data = {"source": row.name, "project": row.project, "zone": zone}
        kind = EventType.ZONE_FAILING if zone in failing else EventType.ZONE_RECOVERED
        tx.emit(kind, {**data, "detail": failing.get(zone)})
    row.failing_zones = sorted(failing)


def _unreadable_zones(db: Snapshot, row: SourceHealth) -> dict[str, str]:
    """Each with the fault of one of its VMs."""
    a_while_ago = db.now - timedelta(seconds=db.settings.compute.minute / 2)
    polled = Instance.project == row.project, Instance.selected, Instance.status == RUNNING
    failed = select(Instance.zone, Instance.unreadable_since, Instance.read_fault).where(
        text(SUSPECT), Instance.source == row.name, Instance.unreadable_since < a_while_ago, *polled
    )
    faults = db.session.execute(failed).all()
    if not faults:
        return {}
    zones = select(Instance.zone, func.count(), func.max(Instance.read_at))
    zones = zones.where(Instance.gone_at.is_(None), *polled).group_by(Instance.zone)
    found = {}
    for zone, vms, last_read in db.session.execute(zones):
        since = [
            fault
            for its_zone, began, fault in faults
            if its_zone == zone and began and (last_read is None or began > last_read)
        ]
        if len(since) >= min(FAILURES_NEEDED, vms):
            found[zone] = f"No VM there can be read. {since[0]}"
    return found
