"""Lists a project's labelled VMs, to learn which are new, which changed and which may be gone."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from broker.instances import outages, source_health
from broker.instances.tracking import Listed, Tracked
from broker.model import instance_ref
from broker.pollers.batch_lookups import BatchLookups
from broker.pollers.budget import Priority
from broker.pollers.calls import Calls
from broker.pollers.clock import clock
from broker.pollers.compute import ComputeError
from broker.pollers.known_vms import KnownVms
from broker.pollers.lookups import Lookups
from broker.pollers.open_requests import OpenRequests
from broker.pollers.replies import Page
from broker.runtime.jobs import HeldLease

# A `get` is quicker than any listing, so a few changes are looked up one by one.
LOOKUPS_A_PAGE = 3


@dataclass
class Discovery:
    lease: HeldLease
    calls: Calls
    vms: KnownVms
    lookups: Lookups
    batches: BatchLookups
    requests: OpenRequests
    # The changes that the last listing showed, and whether each was left to a `get`.
    _changes: dict[Listed, bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        sources, project = self.lease.runtime.settings.sources, self.calls.project
        # Empty once the project's sources are removed. Then only its known VMs are watched.
        self._selectors = {str(s.labels): s.labels for s in sources if s.project == project}

    async def list_project(self) -> None:
        """A listing can take minutes, so each page is acted on as it comes."""
        await self.lease.write(source_health.record_listing_start, self.calls.project)
        vms, began = self.vms, clock()
        # A VM that is found meanwhile may be on a page that has passed, so it isn't expected.
        expected = _Expected(vms.by_ref)
        earlier, self._changes = self._changes, {}
        listed: set[str] = set()
        unreachable: set[str] = set()
        try:
            async for page, is_last_filter in self._pages(detailed=self._needs_details(earlier)):
                unreachable |= page.unreachable
                listed.update(await self._take_in(page, began))
                self._fetch_details(page, earlier)
                if is_last_filter and page.next_token:
                    self._check_missing(set(expected.passed_by(page)) - listed, unreachable)
        except ComputeError:
            vms.unlisted = {}
            return
        for ref in vms.unselected.keys() - listed:
            del vms.unselected[ref]
        missing = expected.refs - listed
        self._forget_missing(missing, unreachable)
        self._check_missing(missing, unreachable)
        await self._record(began, unreachable)

    def _needs_details(self, changes: Iterable[Listed]) -> bool:
        """Whether most VMs are new or changed, as at the first start or after an upgrade."""
        known = len(self.vms.by_ref)
        mostly = not known or sum(map(self._is_changed, changes)) > known / 2
        return mostly and bool(self._selectors)

    async def _record(self, began: float, unreachable: set[str]) -> None:
        now, project = clock(), self.calls.project
        self.vms.listing_seconds = now - began
        unlisted = (self.vms.by_ref[ref] for ref in self.vms.unlisted if ref in self.vms.by_ref)
        checks = [self._next_check(vm) for vm in unlisted]
        lag = max([0, *(now - due for priority, due in checks if priority is not Priority.SETTLED)])
        await self.lease.write(
            source_health.record_listing, project, now - began, sorted(unreachable), lag
        )

    def _fetch_details(self, page: Page, earlier: dict[Listed, bool]) -> None:
        changed = list(filter(self._is_changed, page.vms))
        for vm in changed:
            ref = self._ref(vm)
            self.calls.add_region(vm.zone)
            if ref in self.batches:
                by_get = False
            elif vm in earlier:  # that way may be failing, or stuck in the queue
                by_get = not earlier[vm]
            else:
                few = len(changed) <= LOOKUPS_A_PAGE
                by_get = few and self.calls.has_spare(vm.zone, Priority.KEYLESS)
            self._changes[vm] = by_get
            if by_get:
                self.lookups.schedule(vm.zone, vm.instance_id, Priority.KEYLESS, clock())
            elif ref not in self.batches:
                self.batches.add(ref, vm.name, urgent=ref not in self.vms.by_ref)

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

    def _forget_missing(self, missing: set[str], unreachable: set[str]) -> None:
        """Stop looking for the VMs that are listed again, or whose place can't be reached."""
        for ref in list(self.vms.unlisted):
            vm = self.vms.by_ref.get(ref)
            if vm and ref not in missing:
                self.lookups.cancel_unless_requested(vm.zone, vm.instance_id)
            if not vm or ref not in missing or unreachable.intersection(outages.places(vm.zone)):
                del self.vms.unlisted[ref]

    def _check_missing(self, missing: set[str], unreachable: set[str]) -> None:
        """A listing alone proves no deletion, so each VM that it lacks is looked up by its id."""
        vms, now = self.vms, clock()
        new_names = {vm.name for vm in self._changes} if missing else set()
        for ref in missing:
            vm = vms.by_ref.get(ref)
            if vm is None or unreachable.intersection(outages.places(vm.zone)):
                continue
            vms.unlisted.setdefault(ref, now)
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

    async def _pages(self, *, detailed: bool) -> AsyncIterator[tuple[Page, bool]]:
        """Each with whether it is from the last of the project's filters."""
        filters = list(self._selectors.values()) or [{}]
        for labels in filters:
            async for page in self.calls.pages(labels, Priority.KEYLESS, detailed=detailed):
                yield page, labels is filters[-1]

    def _is_changed(self, vm: Listed) -> bool:
        """Whether a listed VM is new, or differs from what was last seen of it."""
        if vm in self.vms.by_listed:
            return False
        ref = self._ref(vm)
        watched = bool(self._selectors) or ref in self.vms.by_ref
        return watched and self.vms.unselected.get(ref) != vm.etag

    def _ref(self, vm: Listed) -> str:
        return instance_ref(self.calls.project, vm.zone, vm.instance_id)


class _Expected:
    """The VMs that a listing should show. Within a zone, Compute lists them in order of name."""

    def __init__(self, by_ref: dict[str, Tracked]) -> None:
        self.refs = set(by_ref)
        self._to_come: defaultdict[str, list[Tracked]] = defaultdict(list)
        for vm in sorted(by_ref.values(), key=attrgetter("name"), reverse=True):
            self._to_come[vm.zone].append(vm)

    def passed_by(self, page: Page) -> Iterator[str]:
        """The refs that belong on this page, or between it and the one before."""
        for zone, last in {vm.zone: vm.name for vm in page.vms}.items():
            to_come = self._to_come[zone]
            while to_come and to_come[-1].name <= last:
                yield to_come.pop().ref
