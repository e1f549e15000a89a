"""Chores that one replica does for all."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from sqlalchemy import delete, select

from broker.runtime import pruning
from broker.runtime.changes import KEPT_CHANGES
from broker.runtime.jobs import HeldLease
from broker.store.tables import Change, Head, PollRequest
from broker.store.transaction import Transaction

LEASE = "housekeeping"
EVERY_SECONDS = 30
# Pruning looks through every deleted VM that is kept, so it runs less often.
PRUNE_EVERY_ROUNDS = 20

Chore = Callable[[HeldLease], Awaitable[None]]


class Housekeeping:
    def __init__(self, chores: Sequence[Chore], lease: HeldLease) -> None:
        self._chores = chores
        self._lease = lease

    def handover(self) -> dict[str, Any]:
        return {}

    async def run(self) -> None:
        for rounds in itertools.count():
            for chore in self._chores:
                await chore(self._lease)
            await self._lease.write(_sweep)
            if rounds % PRUNE_EVERY_ROUNDS == 0:
                await pruning.prune(self._lease)
            await asyncio.sleep(EVERY_SECONDS)


def _sweep(tx: Transaction) -> None:
    tx.session.execute(delete(PollRequest).where(PollRequest.expires_at < tx.now))
    latest = tx.session.scalars(select(Head.change_serial)).one()
    tx.session.execute(delete(Change).where(Change.serial <= latest - KEPT_CHANGES))
