"""Brings stored VMs in line with the settings after the sources have changed."""

from collections.abc import Sequence

from sqlalchemy import select

from broker.instances import observations, source_health
from broker.runtime import queries
from broker.runtime.jobs import HeldLease
from broker.store import leases
from broker.store.tables import Instance, SourceHealth
from broker.store.transaction import Snapshot


async def close_removed_projects(lease: HeldLease) -> None:
    """No poller runs for a project that left the settings, so housekeeping does this for it."""
    for project in await lease.runtime.read(_abandoned_projects):
        await apply_settings(lease, project)
        await lease.write(source_health.open_project, project)


async def apply_settings(lease: HeldLease, project: str) -> None:
    """Assign each of a project's VMs to its source again, and review its keys."""
    for refs in queries.chunks(await lease.runtime.read(_existing, project)):
        await lease.write(observations.record, [observations.Observation(ref) for ref in refs])


def _existing(db: Snapshot, project: str) -> Sequence[str]:
    query = select(Instance.ref).where(Instance.project == project, Instance.gone_at.is_(None))
    return db.session.scalars(query).all()


def _abandoned_projects(db: Snapshot) -> list[str]:
    """Those that were taken out of the settings, and that no other replica still polls."""
    offered = leases.offered(db)
    once_polled = set(db.session.scalars(select(SourceHealth.project)))
    return [p for p in once_polled - set(db.settings.projects) if leases.polling(p) not in offered]
