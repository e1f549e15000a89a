"""Reads each VM's attributes in its turn, and stores a change once it is known whose it is."""

import asyncio
import math
from functools import partial

from broker.config import Source
from broker.instances.facts import Reading
from broker.instances.observations import Observation
from broker.pollers import readings, schedule
from broker.pollers.budget import Tier
from broker.pollers.clock import clock, dated
from broker.pollers.compute import ComputeError, NoSuchInstance, Oversized
from broker.pollers.context import Context
from broker.pollers.known_vms import KnownVms
from broker.pollers.lookups import Lookups
from broker.pollers.schedule import Target, Unconfirmed


class Reader:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._demand = context.demand
        self.roster = KnownVms(context, on_change=self.plan)
        self.lookups = Lookups(context, self.roster)
        # Reads that found nothing new. Nobody waits for their time to be stored.
        self._uneventful: list[Observation] = []

    def plan(self, target: Target) -> None:
        """Give a VM its place in the queue, after anything about it has changed."""
        vm, context = target.vm, self._context
        source, turn = context.settings.source(vm.source), None
        if source and self.roster.by_ref.get(vm.ref) is target:
            asks = self._demand.about(vm.zone, vm.name, vm.instance_id)
            if asks and target.tried_at == -math.inf and not target.busy:
                target.prompted = True  # it was asked for before we knew of it
            waited = any(ask.question.waiting and ask.question.read for ask in asks)
            lacking = self._demand.is_lacking(vm.ref)
            turn = schedule.next_read(
                target, source, context.settings.compute, clock(), waited=waited, lacking=lacking
            )
        lane = context.lane(vm.zone)
        if source and turn:
            lane.schedule(vm.ref, vm.zone, *turn, partial(self._read, target, source))
        else:
            lane.cancel(vm.ref)
        if target.unconfirmed is None:
            lane.cancel(("confirm", vm.ref))

    async def store_uneventful_reads(self) -> None:
        reads, self._uneventful = self._uneventful, []
        await asyncio.gather(*map(self.roster.record, reads))

    async def _read(self, target: Target, source: Source, tier: Tier) -> None:
        vm, began = target.vm, clock()
        target.busy, target.prompted = True, False
        self._context.recent_reads.note(target)
        try:
            reading = await self._fetch(target, source, began)
        except NoSuchInstance:
            target.failures += 1
            self.lookups.schedule(vm.zone, vm.name, min(tier, Tier.KEYLESS), began)
        except ComputeError as error:
            target.failures += 1
            # Somebody is waiting, and most faults are over at once.
            target.prompted |= tier is Tier.PROMPT and target.failures == 1 and error.is_passing
            if vm.read_fault != error.fault.detail:
                await self.roster.record(Observation(vm.ref, read_fault=error.fault.detail))
            self._demand.tell(
                self._demand.about(vm.zone, vm.name, vm.instance_id), began, fault=error.fault
            )
        else:
            target.failures = 0
            if reading:
                await self._take_in(target, Unconfirmed(reading, vm.name, began, clock()), tier)
        target.busy = False
        self.plan(target)

    async def _fetch(self, target: Target, source: Source, began: float) -> Reading | None:
        """None while an oversized VM's essentials are still being read, one call each."""
        context, vm, got = self._context, target.vm, target.piecemeal
        path = None if got is None else next(p for p in readings.essentials(source) if p not in got)
        reply = context.compute.read(context.project, vm.zone, vm.name, path)
        try:
            raw = await context.watch("getGuestAttributes", vm.zone, vm.ref, reply)
        except Oversized:
            raw = None
        finally:
            target.note_read(began, clock(), context.minute)
        if got is None or path is None:
            target.piecemeal = {} if raw is None else None
            return None if raw is None else readings.of(source, raw)
        got[path] = raw.get(path) if raw else None
        if len(got) < len(readings.essentials(source)):
            return None
        target.piecemeal = None
        return readings.of(source, {p: v for p, v in got.items() if v is not None}, oversized=True)

    async def _take_in(self, target: Target, read: Unconfirmed, tier: Tier) -> None:
        vm, now = target.vm, read.ended
        lane = self._context.lane(vm.zone)
        if read.reading.digest != vm.read_digest:
            target.unconfirmed = read
            if vm.attributes_off:  # the project's metadata can change that, unseen in a listing
                self.lookups.schedule(vm.zone, vm.instance_id, max(tier, Tier.KEYLESS), now)
            # The next listing confirms it for nothing; a `get` is quicker, when there is room.
            room = tier is Tier.PROMPT or (
                tier is not Tier.SETTLED and lane.budget.free_at(tier, now) <= now
            )
            due = 0 if room else now + 3 * self._context.settings.compute.list_seconds
            lane.schedule(("confirm", vm.ref), vm.zone, tier, due, partial(self._confirm, target))
            return
        target.unconfirmed = None
        if tier is Tier.PROMPT:
            self.lookups.schedule(vm.zone, vm.name, tier, now)
        seen = Observation(vm.ref, read_at=dated(read.began))
        if tier is Tier.PROMPT or vm.read_fault or vm.read_at < vm.status_since:
            await self.roster.record(seen)
        else:
            self._uneventful.append(seen)
        self.roster.tell_read(target, read.began)

    async def _confirm(self, target: Target, tier: Tier) -> None:
        read = target.unconfirmed
        answered = read is not None and await self.lookups.make(target.vm.zone, read.name, tier)
        if read and target.unconfirmed is read:
            if answered:  # and the name is another VM's now, or nobody's
                target.unconfirmed = None
                self.plan(target)
            else:
                due = clock() + (0 if tier is Tier.PROMPT else self._context.minute / 12)
                call = partial(self._confirm, target)
                self._context.lane(target.vm.zone).schedule(
                    ("confirm", target.vm.ref), target.vm.zone, max(tier, Tier.KEYLESS), due, call
                )
