"""One project's calls to Compute: a queue and a budget for each region, and each call's outcome."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Mapping
from dataclasses import dataclass
from typing import Any

from broker.instances.facts import Facts
from broker.instances.tracking import Tracked
from broker.model import instance_ref
from broker.pollers import faults
from broker.pollers.budget import Budget, Priority
from broker.pollers.call_queue import CallQueue
from broker.pollers.clock import clock
from broker.pollers.compute import Compute, ComputeError
from broker.pollers.health import Health
from broker.pollers.replies import Page
from broker.runtime.jobs import RENEW_SECONDS, HeldLease
from broker.store.leases import ABANDONED_AT

# In place of a zone, for listings, which have a quota of their own.
LISTINGS = "*"
# One budget for all places where the project has no VMs, however many zones callers make up.
ELSEWHERE = "other"


@dataclass
class Calls:
    """`pages` waits for the budget. The other calls must be started by `queue`."""

    compute: Compute
    project: str
    lease: HeldLease
    health: Health
    tasks: asyncio.TaskGroup
    inherited: Mapping[str, Any]

    def __post_init__(self) -> None:
        handover = self.inherited
        self._queues: dict[str, CallQueue] = {}
        self._unreported_until = min(handover.get(ABANDONED_AT, 0) + RENEW_SECONDS, clock())
        self._budgets = {r: self._new_budget(r) for r in handover.get("spending", {})}

    def add_region(self, zone: str) -> None:
        """Compute has shown a VM in this zone, so its region gets a queue and a budget."""
        if (region := _region(zone)) not in self._queues:
            budget = self._queue(region).budget
            if elsewhere := self._budgets.get(ELSEWHERE):  # some of its calls may have gone here
                budget.assume(elsewhere.spending(clock())["last_minute"], clock())

    def queue(self, zone: str) -> CallQueue:
        region = _region(zone)
        return self._queue(region if zone == LISTINGS or region in self._queues else ELSEWHERE)

    async def pages(
        self,
        labels: Mapping[str, str],
        priority: Priority,
        *,
        detailed: bool,
        names: str = "",
        vital: bool = True,
    ) -> AsyncIterator[Page]:
        """A listing that isn't `vital` is only a short cut, and says nothing about health."""
        page = None
        while page is None or page.next_token:
            await self.queue(LISTINGS).wait_for_slot(priority)
            token = page.next_token if page else ""
            reply = self.compute.list_page(
                self.project, labels, token, detailed=detailed, names=names
            )
            if vital:
                yield (page := await self._observe("list", LISTINGS, clock(), reply))
            else:
                yield (page := await self._heed_quota(LISTINGS, reply))

    def has_spare(self, zone: str, priority: Priority) -> bool:
        return self.queue(zone).budget.has_spare(priority, clock())

    async def get(self, zone: str, handle: str) -> Facts | None:
        reply = self.compute.get(self.project, zone, handle)
        return await self._observe("get", zone, instance_ref(self.project, zone, handle), reply)

    async def read(self, vm: Tracked, path: str | None) -> dict[str, str]:
        reply = self.compute.read(self.project, vm.zone, vm.name, path)
        return await self._observe("getGuestAttributes", vm.zone, vm.ref, reply)

    async def read_port(self, vm: Tracked) -> str:
        """Its faults don't fail the project, since VMs that demand no proof are not affected."""
        reply = self.compute.read_port(self.project, vm.zone, vm.name)
        return await self._heed_quota(vm.zone, reply)

    def handover(self, now: float) -> dict[str, Any]:
        spending = {region: budget.spending(now) for region, budget in self._budgets.items()}
        active = {region: spent for region, spent in spending.items() if spent["by_minute"]}
        return {"spending": active, "recent": {r: self._budgets[r].recent() for r in active}}

    async def _observe[T](self, call: str, zone: str, subject: object, reply: Awaitable[T]) -> T:
        began = clock()
        try:
            result = await self._heed_quota(zone, reply)
        except ComputeError as error:
            await self.health.failed(call, error.fault, zone, subject, began)
            raise
        await self.health.succeeded(call)
        return result

    async def _heed_quota[T](self, zone: str, reply: Awaitable[T]) -> T:
        try:
            return await reply
        except ComputeError as error:
            if error.fault.code == faults.QUOTA:
                self.queue(zone).budget.slow_down(clock())
            raise

    def _queue(self, region: str) -> CallQueue:
        if region not in self._queues:
            budget = self._budgets[region] = self._budgets.get(region) or self._new_budget(region)
            self._queues[region] = CallQueue(budget, clock, lambda: self.lease.is_valid)
            self.tasks.create_task(self._queues[region].run())
        return self._queues[region]

    def _new_budget(self, region: str) -> Budget:
        settings, handover = self.lease.runtime.settings.compute, self.inherited
        budget = Budget(settings.calls_per_minute, settings.minute)
        if spending := handover.get("spending", {}).get(region):
            budget.inherit(spending, handover["recent"][region], clock())
        if self._unreported_until > clock() - settings.minute:
            budget.assume_unreported(self._unreported_until)
        return budget


def _region(zone: str) -> str:
    region = zone.rpartition("-")[0]
    return "global" if zone == LISTINGS else region if "-" in region else ELSEWHERE
