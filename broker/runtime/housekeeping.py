"""Chores that one replica does for all."""

import asyncio
import itertools
from collections.abc import Sequence
from typing import Any

from sqlalchemy import delete, select

from broker.instances import observations, source_health
from broker.runtime import pruning, queries
from broker.runtime.changes import KEPT_NOTICES
from broker.runtime.jobs import Tenure
from broker.store import leases
from broker.store.tables import Ask, Head, Instance, Notice, SourceHealth
from broker.store.transaction import Snapshot, Transaction

LEASE = "housekeeping"
EVERY_SECONDS = 30
# Pruning looks through every deleted VM that is kept, so it runs less often.
PRUNE_EVERY_ROUNDS = 20


class Housekeeping:
    def __init__(self, tenure: Tenure) -> None:
        self._tenure = tenure

    def handover(self) -> dict[str, Any]:
        return {}

    async def run(self) -> None:
        for rounds in itertools.count():
            for project in await self._tenure.fleet.read(_abandoned_projects):
                await apply_settings(self._tenure, project)
                await self._tenure.write(source_health.open_project, project)
            await self._tenure.write(_sweep)
            if rounds % PRUNE_EVERY_ROUNDS == 0:
                await pruning.prune(self._tenure)
            await asyncio.sleep(EVERY_SECONDS)


async def apply_settings(tenure: Tenure, project: str) -> None:
    """Place and judge a project's VMs again, after a change to the sources."""
    for refs in queries.chunks(await tenure.fleet.read(_existing, project)):
        await tenure.write(observations.record, [observations.Observation(ref) for ref in refs])


def _existing(db: Snapshot, project: str) -> Sequence[str]:
    query = select(Instance.ref).where(Instance.project == project, Instance.gone_at.is_(None))
    return db.session.scalars(query).all()


def _abandoned_projects(db: Snapshot) -> list[str]:
    """Those that were taken out of the settings, and that no other replica still polls."""
    offered = leases.offered(db)
    once_polled = set(db.session.scalars(select(SourceHealth.project)))
    return [p for p in once_polled - set(db.settings.projects) if leases.polling(p) not in offered]


def _sweep(tx: Transaction) -> None:
    tx.session.execute(delete(Ask).where(Ask.expires_at < tx.now))
    latest = tx.session.scalars(select(Head.notice)).one()
    tx.session.execute(delete(Notice).where(Notice.serial <= latest - KEPT_NOTICES))
