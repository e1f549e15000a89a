"""Delivers one endpoint's events, one at a time and in order."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress

from broker.hooks import outbox
from broker.hooks.outbox import Round
from broker.hooks.sender import Sender
from broker.runtime.changes import Changes
from broker.runtime.jobs import RENEW_SECONDS, HeldLease
from broker.store.tables import Endpoint

# A round ends after this long, which bounds what a crash makes a receiver see twice.
ROUND_SECONDS = 1
# A retry's time is looked at again this often, in case the clock has stepped.
LONGEST_SLEEP_SECONDS = 10


class DeliveryWorker:
    def __init__(
        self, lease: HeldLease, endpoint_id: str, settle: Callable[[Round], Awaitable[None]]
    ) -> None:
        self._lease = lease
        self._id = endpoint_id
        self._settle = settle
        self._changed = asyncio.Event()  # an operator may have acted
        self._has_work = asyncio.Event()  # that, or there are new events
        self._revision = 0

    async def run(self) -> None:
        """Returns once the endpoint is paused, disabled or deleted, or has another URL."""
        runtime = self._lease.runtime
        with runtime.listening(self._on_changes):
            if not (due := await self._next_round()):
                return
            url = due.endpoint.url
            async with aclosing(Sender(url, runtime.settings.webhooks.allow_networks)) as sender:
                while due and due.endpoint.url == url:
                    if not self._lease.is_valid:
                        await asyncio.sleep(RENEW_SECONDS)
                    elif due.wait_seconds:
                        pause = min(due.wait_seconds, LONGEST_SLEEP_SECONDS)
                        with suppress(TimeoutError):
                            await asyncio.wait_for(self._changed.wait(), pause)
                    elif due.messages or due.obstacle or due.end != due.endpoint.cursor:
                        await self._deliver(sender, due)
                    else:
                        await self._has_work.wait()
                    due = await self._next_round()

    async def _next_round(self) -> Round | None:
        self._changed.clear()
        self._has_work.clear()
        return await self._lease.runtime.read(outbox.next_round, self._id)

    async def _deliver(self, sender: Sender, due: Round) -> None:
        deadline = time.monotonic() + ROUND_SECONDS
        try:
            for message in due.messages:
                if self._changed.is_set() or not self._lease.is_valid:
                    break
                due.outcomes.append(outcome := await sender.send(due.endpoint, message))
                if outcome.error or time.monotonic() > deadline:
                    break
        finally:  # also when the broker stops, so that a restart repeats nothing that was taken
            await self._settle(due)

    def _on_changes(self, changes: Changes) -> None:
        if changes.touch(Endpoint, self._id):
            self._changed.set()
        if self._changed.is_set() or changes.revision != self._revision:
            self._revision = changes.revision
            self._has_work.set()
