"""One project's VMs as the poller knows them. Whatever it learns is stored through here."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta

from broker.instances import observations
from broker.instances.facts import Facts
from broker.instances.observations import Observation
from broker.instances.tracking import Listed, Tracked
from broker.model import instance_ref
from broker.pollers.clock import clock
from broker.pollers.compute import LIST_SECONDS
from broker.pollers.open_requests import OpenRequests
from broker.pollers.read_state import ReadState
from broker.runtime.batcher import Batcher
from broker.runtime.jobs import HeldLease


class KnownVms:
    def __init__(
        self, lease: HeldLease, requests: OpenRequests, on_change: Callable[[Tracked], None]
    ) -> None:
        self.by_ref: dict[str, Tracked] = {}
        self.read_states: dict[str, ReadState] = {}
        # The selected VMs, by what a listing shows of them for as long as they don't change.
        self.by_listed: dict[Listed, Tracked] = {}
        self.count_by_zone: Counter[str] = Counter()
        # The etags of VMs that Compute's filter lets through although no source selects them.
        self.unselected: dict[str, str] = {}
        # The known VMs that the last listing lacked, and since when. Empty if it failed.
        self.unlisted: dict[str, float] = {}
        # How long the last listing took.
        self.listing_seconds = 0.0
        self._refs_by_name: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        # When the latest call began that described a VM, or that found it gone.
        self.described_at: dict[str, float] = {}
        self._gone_at: dict[str, float] = {}
        self._settings = lease.runtime.settings
        self._database = lease.runtime.database
        self._requests = requests
        self._on_change = on_change
        self._records = Batcher(lease.write, observations.record)

    def named(self, zone: str, name: str) -> list[Tracked]:
        """More than one only while a predecessor's deletion is unconfirmed. The newest is last."""
        return [self.by_ref[ref] for ref in self._refs_by_name.get((zone, name), ())]

    def dated(self, moment: float) -> datetime:
        """A reading of `clock`, as a time by the database's clock."""
        return self._database.now() - timedelta(seconds=clock() - moment)

    def track(self, vm: Tracked, state: ReadState | None = None) -> None:
        old, self.by_ref[vm.ref] = self.by_ref.get(vm.ref), vm
        if old is None:
            self.read_states[vm.ref] = state or ReadState()
            self.count_by_zone[vm.zone] += 1
        else:
            self.by_listed.pop(old.listed, None)
        if old is None or old.name != vm.name:
            self._refs_by_name[vm.zone, vm.name].append(vm.ref)
            if old:
                self._forget_name(old)
        if vm.selected:
            self.by_listed[vm.listed] = vm

    async def record(self, seen: Observation) -> None:
        if vm := await self._records.submit(seen):
            self.track(vm)
            self._on_change(vm)
            return
        self.described_at.pop(seen.ref, None)
        if vm := self.by_ref.pop(seen.ref, None):
            del self.read_states[vm.ref]
            self.count_by_zone[vm.zone] -= 1
            self.by_listed.pop(vm.listed, None)
            self._forget_name(vm)
            self._on_change(vm)

    async def found_gone(self, ref: str, began: float) -> None:
        # Kept for as long as a call that began earlier could still be under way.
        recent = clock() - 2 * LIST_SECONDS
        self._gone_at = {ref: at for ref, at in self._gone_at.items() if at > recent}
        self._gone_at[ref] = began
        await self.record(Observation(ref, gone=True))

    async def saw(self, facts: Facts, began: float, *, direct: bool) -> None:
        """A call that began at `began` described this VM: a `get` if `direct`, else a listing."""
        ref = instance_ref(facts.project, facts.zone, facts.instance_id)
        selected = self._settings.source_for(facts.project, facts.labels) is not None
        if not selected:
            self.unselected[ref] = facts.etag
        if began < max(self.described_at.get(ref, 0), self._gone_at.get(ref, 0)):
            return  # a later call got back first
        self.described_at[ref] = began
        await self._store(Observation(ref, facts, direct), facts.name, began)
        if direct or ref in self.by_ref:
            self._requests.tell_found(facts, began, selected=selected)

    async def saw_unchanged(self, vm: Tracked, began: float) -> None:
        await self._store(Observation(vm.ref), vm.name, began)
        self._requests.tell_found(vm, began, selected=vm.selected)

    async def _store(self, seen: Observation, name: str, began: float) -> None:
        """Stores the facts, and an unconfirmed change too if this call proves whose it is."""
        state = self.read_states.get(seen.ref)
        change = state.unconfirmed if state else None
        if state is None or change is None or began < change.ended:
            if seen.facts:
                await self.record(seen)
            return
        # Ids never come back, so a VM with the name before the read and after had it throughout.
        if change.name == name:
            seen = replace(seen, read_at=self.dated(change.began), reading=change.reading)
        await self.record(seen)
        state.stored(change, clock())
        if vm := self.by_ref.get(seen.ref):
            self._on_change(vm)
            if seen.reading:
                self._requests.tell_read(vm, change.began)

    def _forget_name(self, vm: Tracked) -> None:
        self._refs_by_name[vm.zone, vm.name].remove(vm.ref)
        if not self._refs_by_name[vm.zone, vm.name]:
            del self._refs_by_name[vm.zone, vm.name]
