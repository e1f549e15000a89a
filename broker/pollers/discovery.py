"""Lists a project's labelled VMs, to learn which are new, which changed and which may be gone."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field

from broker.instances import outages, source_health
from broker.instances.tracking import Listed, Tracked
from broker.model import instance_ref
from broker.pollers.budget import Priority
from broker.pollers.calls import Calls
from broker.pollers.clock import clock
from broker.pollers.compute import ComputeError
from broker.pollers.known_vms import KnownVms
from broker.pollers.lookups import Lookups
from broker.pollers.open_requests import OpenRequests
from broker.pollers.replies import Page
from broker.runtime.jobs import HeldLease

# Fetching a page in full costs far more than a `get`, so a few changes are looked up one by one.
LOOKUPS_A_PAGE = 3


@dataclass
class Discovery:
    lease: HeldLease
    calls: Calls
    vms: KnownVms
    lookups: Lookups
    requests: OpenRequests
    # The VMs that the previous listing left to be looked up.
    _looked_up: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        sources, project = self.lease.runtime.settings.sources, self.calls.project
        # Empty once the project's sources are removed. Then only its known VMs are watched.
        self._selectors = {str(s.labels): s.labels for s in sources if s.project == project}

    async def list_project(self) -> None:
        await self.lease.write(source_health.record_listing_start, self.calls.project)
        vms, began = self.vms, clock()
        listed: set[str] = set()
        changed: list[Listed] = []
        unreachable: set[str] = set()
        pages = 0
        try:
            async for page in self._pages(detailed=bool(self._selectors) and not vms.by_ref):
                pages += 1
                unreachable |= page.unreachable
                listed.update(await self._take_in(page, began))
                changed += filter(self._is_changed, page.vms)
        except ComputeError:
            vms.unlisted = {}
            return
        for ref in vms.unselected.keys() - listed:
            del vms.unselected[ref]
        self._check_missing(vms.by_ref.keys() - listed, unreachable, {vm.name for vm in changed})
        await self._record(began, unreachable)
        await self._fetch_details(changed, pages, unreachable)

    async def _record(self, began: float, unreachable: set[str]) -> None:
        now, project = clock(), self.calls.project
        unlisted = (self.vms.by_ref[ref] for ref in self.vms.unlisted if ref in self.vms.by_ref)
        checks = [self._next_check(vm) for vm in unlisted]
        lag = max([0, *(now - due for priority, due in checks if priority is not Priority.SETTLED)])
        await self.lease.write(
            source_health.record_listing, project, now - began, sorted(unreachable), lag
        )

    async def _fetch_details(
        self, changed: list[Listed], pages: int, unreachable: set[str]
    ) -> None:
        # Lookups that haven't worked since the last listing may be failing, or stuck in the queue.
        overdue = any(self._ref(vm) in self._looked_up for vm in changed)
        if overdue or len(changed) > LOOKUPS_A_PAGE * pages:
            with suppress(ComputeError):
                await self.lease.write(source_health.record_listing_start, self.calls.project)
                began = clock()
                async for page in self._pages(detailed=True):
                    await self._take_in(page, began)
                await self._record(began, unreachable)
        remaining = list(filter(self._is_changed, changed))
        self._looked_up = set() if overdue else set(map(self._ref, remaining))
        for vm in remaining:
            self.calls.add_region(vm.zone)
            self.lookups.schedule(vm.zone, vm.instance_id, Priority.KEYLESS, clock())

    async def _take_in(self, page: Page, began: float) -> list[str]:
        """Stores what a page shows, and returns the refs of its VMs."""
        vms, requested = self.vms, self.requests.handles()
        refs, storing = [], []
        for listed, facts in page.vms.items():
            vm = vms.by_listed.get(listed)
            refs.append(ref := vm.ref if vm else self._ref(listed))
            if vm is None and self._is_changed(listed):
                storing += [vms.saw(facts, began, direct=False)] if facts else []
            elif (vm := vm or vms.by_ref.get(ref)) and (
                vms.read_states[ref].unconfirmed
                or vm.name in requested
                or vm.instance_id in requested
            ):
                storing.append(vms.saw_unchanged(vm, began))
        await asyncio.gather(*storing)
        return refs

    def _check_missing(self, missing: set[str], unreachable: set[str], new_names: set[str]) -> None:
        """A listing alone proves no deletion, so each VM that it lacks is looked up by its id."""
        vms, now = self.vms, clock()
        before, vms.unlisted = vms.unlisted, {}
        for ref in (before.keys() & vms.by_ref.keys()) - missing:
            vm = vms.by_ref[ref]
            self.lookups.cancel_unless_requested(vm.zone, vm.instance_id)
        for ref in missing:
            vm = vms.by_ref[ref]
            if unreachable.intersection(outages.places(vm.zone)):
                continue
            vms.unlisted[ref] = before.get(ref, now)
            if vm.name in new_names or len(vms.named(vm.zone, vm.name)) > 1:
                priority, due = Priority.DELETION, 0.0  # its successor is held up by it
            else:
                priority, due = self._next_check(vm)
            self.lookups.schedule(vm.zone, vm.instance_id, priority, due)

    def _next_check(self, vm: Tracked) -> tuple[Priority, float]:
        """When to look for a VM that isn't listed."""
        compute = self.lease.runtime.settings.compute
        missing_since, seen_at = self.vms.unlisted[vm.ref], self.vms.described_at.get(vm.ref, 0)
        if (vm.selected or not self._selectors) and seen_at < missing_since:
            return Priority.DELETION, missing_since
        # It is known to be missing for another reason, so listings won't show its deletion.
        due = max(missing_since, seen_at + min(compute.minute, compute.settled_seconds))
        return Priority.RECHECK if vm.has_key else Priority.SETTLED, due

    async def _pages(self, *, detailed: bool) -> AsyncIterator[Page]:
        for labels in self._selectors.values() or [{}]:
            async for page in self.calls.pages(labels, Priority.KEYLESS, detailed=detailed):
                yield page

    def _is_changed(self, vm: Listed) -> bool:
        """Whether a listed VM is new, or differs from what was last seen of it."""
        if vm in self.vms.by_listed:
            return False
        ref = self._ref(vm)
        watched = bool(self._selectors) or ref in self.vms.by_ref
        return watched and self.vms.unselected.get(ref) != vm.etag

    def _ref(self, vm: Listed) -> str:
        return instance_ref(self.calls.project, vm.zone, vm.instance_id)
