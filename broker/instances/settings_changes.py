"""Brings stored VMs in line with the settings after the sources have changed."""

from collections.abc import Sequence

from sqlalchemy import select

from broker.instances import observations, source_health
from broker.keys import renames
from broker.model import KeyState
from broker.runtime import queries
from broker.runtime.jobs import HeldLease
from broker.store import leases
from broker.store.tables import Instance, Key, SourceHealth
from broker.store.transaction import Snapshot


async def close_removed_projects(lease: HeldLease) -> None:
    """For each project that left the settings, start the watch for deletions, or end it."""
    for project in await lease.runtime.read(_abandoned_projects):
        await apply_settings(lease, project)
        await lease.write(source_health.open_project, project)
        await lease.write(source_health.settle_project, project)


async def apply_settings(lease: HeldLease, project: str) -> None:
    """Assign each of a project's VMs to its source again, and review its keys."""
    await lease.write(renames.apply, project)
    for refs in queries.chunks(await lease.runtime.read(_existing, project)):
        await lease.write(observations.record, [observations.Observation(ref) for ref in refs])


def _existing(db: Snapshot, project: str) -> Sequence[str]:
    query = select(Instance.ref).where(Instance.project == project, Instance.gone_at.is_(None))
    return db.session.scalars(query).all()


def _abandoned_projects(db: Snapshot) -> list[str]:
    """Those that were taken out of the settings, and that no replica polls."""
    offered = leases.offered(db)
    keyed = select(Instance.project).join(Instance.keys).where(Key.state == KeyState.APPROVED)
    query = select(SourceHealth.project).union(
        keyed.where(Instance.project.not_in(db.settings.projects))
    )
    removed = set(db.session.scalars(query)) - set(db.settings.projects)
    return [project for project in removed if leases.polling(project) not in offered]
