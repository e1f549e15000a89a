"""Lists a project's labelled VMs, to learn which are new, which changed and which to look for."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress

from broker.instances import source_health
from broker.pollers import faults
from broker.pollers.budget import Tier
from broker.pollers.clock import clock
from broker.pollers.compute import ComputeError
from broker.pollers.context import LISTINGS, Context
from broker.pollers.known_vms import KnownVms
from broker.pollers.lookups import Lookups
from broker.pollers.replies import Listed, Page
from broker.pollers.schedule import Target

# Fetching a page in full costs far more than a `get`, so a few changes are looked up one by one.
LOOKUPS_A_PAGE = 3


class Discovery:
    def __init__(self, context: Context, roster: KnownVms, lookups: Lookups) -> None:
        self._context = context
        self._roster = roster
        self._demand = context.demand
        self._look_up = lookups.schedule
        self._looked_up: set[str] = set()

    async def run(self) -> None:
        while True:
            self._context.listing_due.clear()
            began = clock()
            try:
                await self._survey(began)
            except ComputeError:
                self._roster.unlisted = set()
            await self._retest_faults()
            await asyncio.sleep(min(self._context.settings.compute.list_seconds / 2, 1))
            await self._context.listing_due.wait()

    async def _survey(self, began: float) -> None:
        roster = self._roster
        unchanged: set[Target] = set()
        listed: set[str] = set()
        differing: list[Listed] = []
        unreachable: set[str] = set()
        pages = 0
        async for page in self._pages(detailed=not roster.by_ref):
            pages += 1
            unreachable |= page.unreachable
            same, others = await self._take_in(page, began)
            unchanged.update(same)
            listed.update(vm.ref for vm in others)
            differing += filter(self._differs, others)
        for ref in roster.unselected.keys() - listed:
            del roster.unselected[ref]
        absent = {ref for ref, target in roster.by_ref.items() if target not in unchanged} - listed
        self._look_for_the_absent(absent, unreachable, {vm.name for vm in differing})
        await self._context.lease.write(
            source_health.record_listing,
            self._context.project,
            clock() - began,
            sorted(unreachable),
        )

        # Look-ups that haven't worked since the last listing may be failing, or starved.
        overdue = any(vm.ref in self._looked_up for vm in differing)
        if overdue or len(differing) > LOOKUPS_A_PAGE * pages:
            with suppress(ComputeError):
                await self._describe()
        remaining = list(filter(self._differs, differing))
        self._looked_up = set() if overdue else {vm.ref for vm in remaining}
        for vm in remaining:
            self._look_up(vm.zone, vm.instance_id, Tier.KEYLESS, clock())

    async def _retest_faults(self) -> None:
        """A fault is cleared by a call that works, and some calls are rare."""
        health, any_vm = self._context.health, next(iter(self._roster.by_ref.values()), None)
        if any_vm is None:
            health.succeeded("get")
            health.succeeded("getGuestAttributes")
            await self._context.report_health()
        elif "get" in health.faults:
            self._look_up(any_vm.vm.zone, any_vm.vm.instance_id, Tier.LACKING, clock())

    async def _describe(self) -> None:
        began = clock()
        async for page in self._pages(detailed=True):
            await self._take_in(page, began)

    async def _take_in(self, page: Page, began: float) -> tuple[list[Target], list[Listed]]:
        """Returns the known VMs that haven't changed, and all that have no known mark."""
        roster, asked_for = self._roster, self._demand.handles()
        same, others, described = [], [], []
        for mark in page.marks:
            if target := roster.by_mark.get(mark):
                same.append(target)
                continue
            others.append(vm := page.listed(mark))
            if self._differs(vm):
                described += [vm.facts] if vm.facts else []
            elif target := roster.by_ref.get(vm.ref):
                same.append(target)
        awaited = [
            roster.saw_unchanged(target, began)
            for target in same
            if target.unconfirmed
            or (asked_for and (target.vm.name in asked_for or target.vm.instance_id in asked_for))
        ]
        await asyncio.gather(roster.saw(described, began, direct=False), *awaited)
        return same, others

    def _look_for_the_absent(
        self, absent: set[str], unreachable: set[str], new_names: set[str]
    ) -> None:
        """A listing alone proves nothing: each VM that it lacks is asked for by its id."""
        roster, context = self._roster, self._context
        before, roster.unlisted = roster.unlisted, set()
        for ref in (before & roster.by_ref.keys()) - absent:
            vm = roster.by_ref[ref].vm
            if not self._demand.about(vm.zone, vm.instance_id):
                context.lane(vm.zone).cancel((vm.zone, vm.instance_id))
        again_in = min(context.minute, context.settings.compute.settled_seconds)
        for ref in absent:
            target = roster.by_ref[ref]
            vm = target.vm
            if vm.zone in unreachable or faults.ANY_ZONE in unreachable:
                continue
            roster.unlisted.add(ref)
            succeeded = vm.name in new_names or len(roster.named(vm.zone, vm.name)) > 1
            if not succeeded and (not vm.selected or ref in before):
                tier, due = Tier.SETTLED, target.facts_at + again_in
            elif succeeded or self._demand.about(vm.zone, vm.instance_id):
                tier, due = Tier.KEYLESS, clock()  # somebody is held up by it
            else:
                tier, due = Tier.BOOTING, clock()
            self._look_up(vm.zone, vm.instance_id, tier, due)

    async def _pages(self, *, detailed: bool) -> AsyncIterator[Page]:
        context = self._context
        selectors = [s.labels for s in context.settings.sources if s.project == context.project]
        for labels in {str(labels): labels for labels in selectors}.values():
            page = await self._page(labels, "", detailed)
            yield page
            while page.next_token:
                page = await self._page(labels, page.next_token, detailed)
                yield page

    async def _page(self, labels: Mapping[str, str], token: str, detailed: bool) -> Page:
        context = self._context
        await context.lane(LISTINGS).turn(Tier.KEYLESS)
        reply = context.compute.list_page(context.project, labels, token, detailed=detailed)
        return await context.watch("list", LISTINGS, clock(), reply)

    def _differs(self, vm: Listed) -> bool:
        roster = self._roster
        return vm.mark not in roster.by_mark and roster.unselected.get(vm.ref) != vm.etag
