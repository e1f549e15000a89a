"""The leased job: it keeps one courier running for each enabled endpoint."""

import asyncio
from typing import Any

from broker.hooks import endpoints, outbox
from broker.hooks.worker import Courier
from broker.runtime.batcher import Batcher
from broker.runtime.changes import News
from broker.runtime.jobs import Tenure


class Dispatcher:
    def __init__(self, tenure: Tenure) -> None:
        self._tenure = tenure
        self._settling = Batcher(tenure.write, outbox.settle)
        self._running: set[str] = set()
        self._changed = asyncio.Event()

    def handover(self) -> dict[str, Any]:
        return {}

    async def run(self) -> None:
        fleet = self._tenure.fleet
        try:
            with fleet.listening(self._on_news):
                async with asyncio.TaskGroup() as couriers:
                    while True:
                        self._changed.clear()
                        for endpoint_id, url in (await fleet.read(outbox.enabled)).items():
                            if endpoint_id not in self._running:
                                self._running.add(endpoint_id)
                                couriers.create_task(self._serve(endpoint_id, url))
                        await self._changed.wait()
        finally:
            await self._settling.drain()

    async def _serve(self, endpoint_id: str, url: str) -> None:
        await Courier(self._tenure, endpoint_id, self._settling.submit).run(url)
        self._running.remove(endpoint_id)
        self._changed.set()  # it may have been resumed while its courier was leaving

    def _on_news(self, news: News) -> None:
        if news.concerns(endpoints.TOPIC):
            self._changed.set()
