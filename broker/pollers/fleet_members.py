"""Has Compute confirm that the members of waited-for fleets still exist, as they are stored.

All the waits that are due share one listing, whose filter is as narrow as their members allow.
"""

import asyncio
import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

from sqlalchemy import select

from broker.auth.tokens import OWNER
from broker.instances.listing import InstanceFilter
from broker.pollers.batch_lookups import MAX_FILTER_LENGTH
from broker.pollers.budget import Priority
from broker.pollers.calls import Calls
from broker.pollers.clock import clock
from broker.pollers.compute import ComputeError
from broker.pollers.known_vms import KnownVms
from broker.pollers.lookups import Lookups
from broker.pollers.open_requests import OpenRequest, OpenRequests
from broker.runtime.runtime import Runtime
from broker.store.tables import Instance
from broker.store.transaction import Snapshot

# So that one large fleet's listing doesn't hold up the waits for small ones.
LISTINGS_AT_ONCE = 3
# If more members than this differ from the listing, they are left to the project's next listing.
MAX_LOOKUPS = 10
LOOKUP_SECONDS = 5


@dataclass
class FleetMembers:
    runtime: Runtime
    calls: Calls
    vms: KnownVms
    lookups: Lookups
    requests: OpenRequests
    list_soon: Callable[[], None]
    # The ids of the poll requests that have begun a round.
    _due: asyncio.Queue[str] = field(default_factory=asyncio.Queue)

    def confirm_for(self, request_id: str) -> None:
        self._due.put_nowait(request_id)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as workers:
            for _ in range(LISTINGS_AT_ONCE):
                workers.create_task(self._work())

    async def _work(self) -> None:
        while True:
            ids = {await self._due.get()}
            ids.update(self._due.get_nowait() for _ in range(self._due.qsize()))
            if due := [request for request in self.requests.about("", "") if request.id in ids]:
                await self._confirm(due)

    async def _confirm(self, due: Sequence[OpenRequest]) -> None:
        began = clock()
        fleets = {request.id: InstanceFilter(**request.question.fleet or {}) for request in due}
        refs, labels = await self.runtime.read(_stored, set(fleets.values()))
        doubted = set(labels)
        with suppress(ComputeError):  # then none is confirmed, and the waits try again
            doubted -= await self._list(labels)
            if len(doubted) > MAX_LOOKUPS:
                self.list_soon()
            else:
                await asyncio.gather(*map(self._look_up, doubted))
        doubted = {ref for ref in doubted if self.vms.described_at.get(ref, -math.inf) < began}
        for request in due:
            unconfirmed = tuple(ref for ref in refs[fleets[request.id]] if ref in doubted)
            learnt = {"round": request.question.round, "unconfirmed": unconfirmed}
            self.requests.tell([request], began, **learnt)

    async def _list(self, labels: Mapping[str, Mapping[str, str]]) -> set[str]:
        """Takes the members' labels by ref. Returns the refs that Compute lists unchanged."""
        names = {vm.name for ref in labels if (vm := self.vms.by_ref.get(ref))}
        unchanged: set[str] = set()
        if names:
            shared = dict(set.intersection(*(set(each.items()) for each in labels.values())))
            pattern = "|".join(sorted(names))
            if len(pattern) > MAX_FILTER_LENGTH:
                pattern = f"{commonprefix(list(names))}.*"  # noqa: RUF071 (they are no paths)
            pages = self.calls.pages(shared, Priority.SETTLED, detailed=False, names=pattern)
            async for page in pages:
                unchanged.update(vm.ref for vm in map(self.vms.by_listed.get, page.vms) if vm)
        return unchanged

    async def _look_up(self, ref: str) -> None:
        _, zone, instance_id = ref.split("/")
        with suppress(TimeoutError):
            slot = self.calls.queue(zone).wait_for_slot(Priority.KEYLESS)
            await asyncio.wait_for(slot, LOOKUP_SECONDS)
            await self.lookups.make(zone, instance_id, Priority.KEYLESS)


def _stored(
    db: Snapshot, fleets: Collection[InstanceFilter]
) -> tuple[dict[InstanceFilter, list[str]], dict[str, Any]]:
    """The refs of each fleet's members, and every member's labels."""
    refs, labels = {}, {}
    for fleet in fleets:
        query = fleet.narrow(select(Instance.ref, Instance.labels).where(Instance.selected), OWNER)
        found = dict(db.connection.execute(query).all())
        refs[fleet] = list(map(sys.intern, found))  # one copy for all fleets
        labels.update(found)
    return refs, labels
