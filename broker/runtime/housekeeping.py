"""Chores that one replica does for all."""

import asyncio
import itertools
from collections.abc import Sequence
from typing import Any

from sqlalchemy import delete, select

from broker.instances import observations, source_health
from broker.runtime import pruning, queries
from broker.runtime.changes import KEPT_CHANGES
from broker.runtime.jobs import HeldLease
from broker.store import leases
from broker.store.tables import Change, Head, Instance, PollRequest, SourceHealth
from broker.store.transaction import Snapshot, Transaction

LEASE = "housekeeping"
EVERY_SECONDS = 30
# Pruning looks through every deleted VM that is kept, so it runs less often.
PRUNE_EVERY_ROUNDS = 20


class Housekeeping:
    def __init__(self, lease: HeldLease) -> None:
        self._lease = lease

    def handover(self) -> dict[str, Any]:
        return {}

    async def run(self) -> None:
        for rounds in itertools.count():
            for project in await self._lease.runtime.read(_abandoned_projects):
                await apply_settings(self._lease, project)
                await self._lease.write(source_health.open_project, project)
            await self._lease.write(_sweep)
            if rounds % PRUNE_EVERY_ROUNDS == 0:
                await pruning.prune(self._lease)
            await asyncio.sleep(EVERY_SECONDS)


async def apply_settings(lease: HeldLease, project: str) -> None:
    """Place and judge a project's VMs again, after a change to the sources."""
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


def _sweep(tx: Transaction) -> None:
    tx.session.execute(delete(PollRequest).where(PollRequest.expires_at < tx.now))
    latest = tx.session.scalars(select(Head.change_serial)).one()
    tx.session.execute(delete(Change).where(Change.serial <= latest - KEPT_CHANGES))
