"""The job that delivers webhooks. It keeps one worker running for each enabled endpoint."""

import asyncio
from typing import Any

from broker.hooks import outbox
from broker.hooks.worker import DeliveryWorker
from broker.runtime.batcher import Batcher
from broker.runtime.changes import Changes
from broker.runtime.jobs import HeldLease
from broker.store.tables import Endpoint


class Dispatcher:
    def __init__(self, lease: HeldLease) -> None:
        self._lease = lease
        self._settling = Batcher(lease.write, outbox.settle)
        self._running: set[str] = set()
        self._changed = asyncio.Event()

    def handover(self) -> dict[str, Any]:
        return {}

    async def run(self) -> None:
        runtime = self._lease.runtime
        try:
            with runtime.listening(self._on_changes):
                async with asyncio.TaskGroup() as workers:
                    while True:
                        self._changed.clear()
                        for endpoint_id in await runtime.read(outbox.enabled):
                            if endpoint_id not in self._running:
                                self._running.add(endpoint_id)
                                workers.create_task(self._serve(endpoint_id))
                        await self._changed.wait()
        finally:
            await self._settling.drain()

    async def _serve(self, endpoint_id: str) -> None:
        await DeliveryWorker(self._lease, endpoint_id, self._settling.submit).run()
        self._running.remove(endpoint_id)
        self._changed.set()  # it may have a new URL, or have been resumed meanwhile

    def _on_changes(self, changes: Changes) -> None:
        if changes.touch(Endpoint):
            self._changed.set()
