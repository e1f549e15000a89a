"""One project's VMs as the poller knows them, kept in step with the database."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from broker.instances import observations
from broker.instances.facts import Facts
from broker.instances.observations import Observation
from broker.instances.tracking import Tracked
from broker.model import instance_ref
from broker.pollers import replies
from broker.pollers.clock import clock, dated
from broker.pollers.compute import LIST_SECONDS
from broker.pollers.context import Context
from broker.pollers.schedule import Target
from broker.runtime.batcher import Batcher


class KnownVms:
    def __init__(self, context: Context, on_change: Callable[[Target], None]) -> None:
        self.by_ref: dict[str, Target] = {}
        # The selected VMs, by how a listing shows them for as long as they don't change.
        self.by_mark: dict[str, Target] = {}
        # Fingerprints of VMs that Compute's filter lets through although no source selects them.
        self.unselected: dict[str, str] = {}
        # The known VMs that the last listing should have shown and didn't. Empty if it failed.
        self.unlisted: set[str] = set()
        self._by_name: defaultdict[tuple[str, str], list[Target]] = defaultdict(list)
        self._gone_at: dict[str, float] = {}
        self._settings = context.settings
        self._demand = context.demand
        self._zones = context.zones
        self._on_change = on_change
        self._records = Batcher(context.lease.write, observations.record)

    def named(self, zone: str, name: str) -> list[Target]:
        """More than one only while a predecessor's deletion is unconfirmed. The newest is last."""
        return self._by_name.get((zone, name), [])

    def track(self, vm: Tracked, facts_at: float) -> Target:
        target = self.by_ref.get(vm.ref)
        if target is None:
            target = self.by_ref[vm.ref] = Target(vm, facts_at)
            self._zones[vm.zone] += 1
            self._by_name[vm.zone, vm.name].append(target)
        elif target.vm.name != vm.name:
            self._forget_name(target)
            self._by_name[vm.zone, vm.name].append(target)
        self.by_mark.pop(_mark(target.vm), None)
        target.vm = vm
        if vm.selected:
            self.by_mark[_mark(vm)] = target
        return target

    async def record(self, seen: Observation, facts_at: float = 0) -> None:
        vm = await self._records.submit(seen)
        if vm is not None:
            self._on_change(self.track(vm, facts_at))
        elif target := self.by_ref.pop(seen.ref, None):
            self._zones[target.vm.zone] -= 1
            self.by_mark.pop(_mark(target.vm), None)
            self._forget_name(target)
            self._on_change(target)

    async def found_gone(self, ref: str, began: float) -> None:
        # Kept for as long as a call that began earlier could still be under way.
        recent = clock() - 2 * LIST_SECONDS
        self._gone_at = {ref: at for ref, at in self._gone_at.items() if at > recent}
        self._gone_at[ref] = began
        await self.record(Observation(ref, gone=True))

    async def saw(self, sightings: Sequence[Facts], began: float, *, direct: bool) -> None:
        """Compute showed these VMs, in a call that began at `began`."""
        await asyncio.gather(*(self._saw(facts, began, direct) for facts in sightings))

    async def saw_unchanged(self, target: Target, began: float) -> None:
        vm = target.vm
        await self._store(vm.ref, target, vm.name, None, began, direct=False)
        self._tell_found(vm.zone, vm.name, vm.instance_id, vm.selected, began)

    async def _saw(self, facts: Facts, began: float, direct: bool) -> None:
        ref = instance_ref(facts.project, facts.zone, facts.instance_id)
        selected = self._settings.source_for(facts.project, facts.labels) is not None
        if not selected:
            self.unselected[ref] = facts.etag
        target = self.by_ref.get(ref)
        if began < max(target.facts_at if target else 0, self._gone_at.get(ref, 0)):
            return  # a later call got back first
        if target:
            target.facts_at = began
        await self._store(ref, target, facts.name, facts, began, direct=direct)
        if direct or ref in self.by_ref:
            self._tell_found(facts.zone, facts.name, facts.instance_id, selected, began)

    async def _store(
        self,
        ref: str,
        target: Target | None,
        name: str,
        facts: Facts | None,
        began: float,
        *,
        direct: bool,
    ) -> None:
        held = target.unconfirmed if target else None
        if target is None or held is None or began < held.ended:
            if facts:
                await self.record(Observation(ref, facts, direct), began)
            return
        # Ids never come back, so a VM with the name before the read and after had it throughout.
        seen = Observation(ref, facts, direct)
        if held.name == name:
            seen = replace(seen, read_at=dated(held.began), reading=held.reading)
        await self.record(seen, began)
        if target.unconfirmed is held:
            target.unconfirmed = None
            self._on_change(target)
        if seen.reading:
            self.tell_read(target, held.began)

    def tell_read(self, target: Target, began: float) -> None:
        vm = target.vm
        asks = self._demand.about(vm.zone, vm.name, vm.instance_id)
        self._demand.tell(asks, began, read=vm.instance_id, fault=None)

    def _tell_found(
        self, zone: str, name: str, instance_id: str, selected: bool, began: float
    ) -> None:
        asks = self._demand.about(zone, name, instance_id)
        self._demand.tell(asks, began, found=instance_id, selected=selected)

    def _forget_name(self, target: Target) -> None:
        name = target.vm.zone, target.vm.name
        self._by_name[name].remove(target)
        if not self._by_name[name]:
            del self._by_name[name]


def _mark(vm: Tracked) -> str:
    return replies.mark(vm.zone, vm.instance_id, vm.name, vm.status, vm.etag)
