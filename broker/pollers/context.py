"""What the parts of one project's poller share: its lease, budgets, asks and health."""

import asyncio
from collections import Counter
from collections.abc import Awaitable
from typing import Any, TypeVar

import structlog

from broker.instances import source_health
from broker.pollers import faults
from broker.pollers.budget import Budget
from broker.pollers.call_queue import CallQueue
from broker.pollers.clock import clock
from broker.pollers.compute import Compute, ComputeError
from broker.pollers.health import Health
from broker.pollers.open_requests import OpenRequests
from broker.pollers.recent_reads import RecentReads
from broker.runtime.jobs import RENEW_SECONDS, HeldLease
from broker.store.leases import ABANDONED_AT

T = TypeVar("T")

# In place of a zone, for listings, which have a quota of their own.
LISTINGS = "*"
# More than Google has. Anyone with a token can name a zone, and must not mint budgets by it.
MAX_REGIONS = 64

log = structlog.get_logger()


class Context:
    # Set while the poller runs.
    tasks: asyncio.TaskGroup

    def __init__(
        self, lease: HeldLease, compute: Compute, project: str, demand: OpenRequests
    ) -> None:
        self.lease = lease
        self.compute = compute
        self.project = project
        self.demand = demand
        self.settings = lease.runtime.settings
        self.minute = self.settings.compute.minute
        self.health = Health({})
        self.recent_reads = RecentReads(lease.claim.handover, self.minute)
        self.listing_due = asyncio.Event()
        # How many VMs each zone has.
        self.zones: Counter[str] = Counter()
        self._lanes: dict[str, CallQueue] = {}
        self._budgets: dict[str, Budget] = {}
        self._unreported_until = min(
            lease.claim.handover.get(ABANDONED_AT, 0) + RENEW_SECONDS, clock()
        )
        for region in lease.claim.handover.get("spending", {}):
            self._budget(region)

    def lane(self, zone: str) -> CallQueue:
        region = "global" if zone == LISTINGS else self._region(zone)
        if region not in self._lanes:
            lane = self._lanes[region] = CallQueue(
                self._budget(region), clock, lambda: self.lease.is_valid
            )
            self.tasks.create_task(lane.run())
        return self._lanes[region]

    async def watch(self, call: str, zone: str, witness: object, reply: Awaitable[T]) -> T:
        """Await a call to Compute, and note what its outcome says about the project."""
        began = clock()
        try:
            result = await reply
        except ComputeError as error:
            if error.fault.code == faults.QUOTA:
                self.lane(zone).budget.slow_down(clock())
            self.health.failed(call, error.fault, zone, witness, self.zones)
            await self.report_health()
            if error.fault.lasting and self.health.is_standing(call, error.fault):
                self.demand.tell(self.demand, began, fault=error.fault)
            raise
        self.health.succeeded(call)
        await self.report_health()
        return result

    async def report_health(self) -> None:
        if self.health.faults != self.health.reported:
            self.health.reported = standing = dict(self.health.faults)
            details = [fault.detail for fault in standing.values()]
            log.warning(
                "project failing" if details else "project recovered",
                project=self.project,
                faults=details,
            )
            await self.lease.write(source_health.record_faults, self.project, standing)

    def handover(self) -> dict[str, Any]:
        now = clock()
        spending = {region: budget.spending(now) for region, budget in self._budgets.items()}
        active = {region: spent for region, spent in spending.items() if spent["by_minute"]}
        recent = {region: self._budgets[region].recent() for region in active}
        return {"spending": active, "recent": recent, **self.recent_reads.handover(now)}

    def _region(self, zone: str) -> str:
        region = zone.rpartition("-")[0]
        known = region in self._budgets or len(self._budgets) < MAX_REGIONS
        return region if known and "-" in region else "other"

    def _budget(self, region: str) -> Budget:
        if region not in self._budgets:
            budget = Budget(self.settings.compute.calls_per_minute, self.minute)
            handover = self.lease.claim.handover
            if spending := handover.get("spending", {}).get(region):
                budget.inherit(spending, handover["recent"][region], clock())
            if self._unreported_until > clock() - self.minute:
                budget.assume_unreported(self._unreported_until)
            self._budgets[region] = budget
        return self._budgets[region]
