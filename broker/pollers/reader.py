"""Reads each VM's attributes when they are due, and has Compute confirm whose a change is."""

import asyncio
import math
from dataclasses import dataclass, field, replace
from functools import partial

from broker.config import Settings, Source
from broker.instances.facts import PORT_UNREADABLE, Proof, Reading
from broker.instances.observations import Observation
from broker.instances.tracking import Tracked
from broker.pollers import schedule, serial_port
from broker.pollers.batch_lookups import BatchLookups
from broker.pollers.budget import Priority
from broker.pollers.calls import Calls
from broker.pollers.clock import clock
from broker.pollers.compute import ComputeError, NoSuchInstance, Oversized
from broker.pollers.known_vms import KnownVms
from broker.pollers.lookups import Lookups
from broker.pollers.open_requests import OpenRequests
from broker.pollers.read_state import Change, ReadState
from broker.pollers.recent_reads import RecentReads
from broker.pollers.schedule import Slot
from broker.pollers.signals import Signals


@dataclass
class Reader:
    settings: Settings
    calls: Calls
    vms: KnownVms
    lookups: Lookups
    batches: BatchLookups
    requests: OpenRequests
    recent_reads: RecentReads
    # Reads that found nothing new. Nobody waits for their time to be stored.
    _uneventful: list[Observation] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._signals = Signals(self.calls, self.settings.compute.minute, self._read_soon)

    def plan(self, vm: Tracked) -> None:
        """Queue a VM's next read, or cancel it. Called after anything about the VM has changed."""
        vm, state = self.vms.by_ref.get(vm.ref, vm), self.vms.read_states.get(vm.ref)
        self.calls.add_region(vm.zone)
        source, queue = self.settings.source(vm.source), self.calls.queue(vm.zone)
        # Both are queued and the first to start cancels the other, so a request delays nothing.
        requested, routine = self._next_reads(vm, state) if state else (None, None)
        for key, read in ((("requested", vm.ref), requested), (vm.ref, routine)):
            if source and read:
                queue.schedule(key, vm.zone, *read, partial(self._read, vm.ref, source))
            else:
                queue.cancel(key)
        if state is None or state.unconfirmed is None:
            queue.cancel(("confirm", vm.ref))
        awaited = self.requests.is_waited_for(vm) or self.requests.is_lacking(vm.ref)
        self._signals.plan(vm, awaited=awaited and state is not None)

    async def store_uneventful_reads(self) -> None:
        reads, self._uneventful = self._uneventful, []
        await asyncio.gather(*map(self.vms.record, reads))

    def _next_reads(self, vm: Tracked, state: ReadState) -> tuple[Slot | None, Slot | None]:
        if state.last_read == -math.inf and not state.reading:
            for request in self.requests.about_vm(vm):  # they came before we knew of the VM
                state.request(signing_in=request.question.signing_in)
        waited, lacking = self.requests.is_waited_for(vm), self.requests.is_lacking(vm.ref)
        now = clock()
        return (
            schedule.requested_read(vm, state, self.settings.compute.minute, now),
            schedule.routine_read(vm, state, self.settings, now, waited=waited, lacking=lacking),
        )

    def _read_soon(self, vm: Tracked) -> None:
        self.vms.read_states[vm.ref].request()
        self.plan(vm)

    async def _read(self, ref: str, source: Source, priority: Priority) -> None:
        if ref not in self.vms.by_ref:
            return
        vm, state, began = self.vms.by_ref[ref], self.vms.read_states[ref], clock()
        priority = state.requested or priority
        self.recent_reads.note(vm.ref, state)
        try:
            reading = await self._fetch(vm, state, source)
            if reading and _needs_proof(vm, reading, priority):
                reading = replace(
                    reading, proof=await self._fetch_proof(vm, source, reading, priority)
                )
        except NoSuchInstance:
            state.failed()
            self.lookups.schedule(vm.zone, vm.name, min(priority, Priority.KEYLESS), began)
        except ComputeError as error:
            # Somebody is waiting, and most faults are over at once.
            state.failed(priority if priority <= Priority.REQUESTED and error.is_passing else None)
            if vm.read_fault != error.fault.detail:
                await self.vms.record(Observation(vm.ref, read_fault=error.fault.detail))
            self.requests.tell(self.requests.about_vm(vm), began, fault=error.fault)
        else:
            latest = self.vms.by_ref.get(vm.ref, vm)
            if reading and latest.differs_from(reading):
                change = Change(reading, vm.name, began, clock(), _has_key(source, reading))
                state.found_change(change)
                self._plan_confirmation(latest, change, priority)
            elif reading:
                state.settle(state.unconfirmed)
                await self._found_no_change(latest, began, priority)
        state.end()
        self.plan(vm)

    async def _fetch(self, vm: Tracked, state: ReadState, source: Source) -> Reading | None:
        began, path = clock(), state.start(source)
        self.plan(vm)
        try:
            values = await self.calls.read(vm, path)
        except Oversized:
            values = None
        finally:
            state.count_call(began, clock(), self.settings.compute.minute)
        return state.answered(source, path, values)

    async def _fetch_proof(
        self, vm: Tracked, source: Source, reading: Reading, priority: Priority
    ) -> Proof:
        # No other read of the VM can begin until this one ends, so it must not wait long.
        await self.calls.queue(vm.zone).wait_for_slot(min(priority, Priority.KEYLESS), first=True)
        try:
            text = await self.calls.read_port(vm)
        except ComputeError as error:
            return Proof(fault=f"{PORT_UNREADABLE} {error.fault.detail}")
        self._signals.start_from(vm, text)
        return serial_port.parse(text, vm.instance_id, source, reading)

    async def _found_no_change(self, vm: Tracked, began: float, priority: Priority) -> None:
        requested = priority <= Priority.REQUESTED
        seen = Observation(vm.ref, read_at=self.vms.dated(began))
        if requested:  # the name may be another VM's by now
            self.lookups.schedule(vm.zone, vm.name, Priority.REQUESTED, clock())
        if requested or vm.read_fault or vm.unread:
            await self.vms.record(seen)
        else:
            self._uneventful.append(seen)
        self.requests.tell_read(vm, began)

    def _plan_confirmation(self, vm: Tracked, change: Change, priority: Priority) -> None:
        now = clock()
        if vm.attributes_enabled is False:  # project metadata may have changed that, unlisted
            self.lookups.schedule(vm.zone, vm.instance_id, max(priority, Priority.KEYLESS), now)
        if priority is Priority.EXPECTED and change.has_key and not vm.has_key:
            priority = Priority.KEYLESS  # its minion is about to sign in
        # A listing confirms many in one call. A `get` is quicker, if the budget has one free.
        at_once = priority is Priority.REQUESTED
        if not at_once and priority is not Priority.SETTLED:  # the next listing will do for those
            at_once = bool(change.reading.values) and self.calls.has_spare(vm.zone, priority)
            if not at_once:
                self.batches.add(vm.ref, change.name, urgent=True)
        between_listings = max(self.settings.compute.list_seconds, self.vms.listing_seconds)
        due = 0 if at_once else now + 3 * between_listings
        # A minion that is signing in shouldn't queue behind the confirmations for a crowd of waits.
        confirming = priority if priority is Priority.SIGNING_IN else Priority.CONFIRMATION
        self._queue_confirmation(vm, confirming, due, tries=1)

    def _queue_confirmation(self, vm: Tracked, priority: Priority, due: float, tries: int) -> None:
        call = partial(self._confirm, vm, tries)
        self.calls.queue(vm.zone).schedule(("confirm", vm.ref), vm.zone, priority, due, call)

    async def _confirm(self, vm: Tracked, tries: int, priority: Priority) -> None:
        state = self.vms.read_states.get(vm.ref)
        if state is None or (change := state.unconfirmed) is None:
            return
        if await self.lookups.make(vm.zone, change.name, priority):
            state.settle(change)  # if the lookup didn't store it, the name is no longer this VM's
            self.plan(vm)
        elif state.unconfirmed is change:
            pause = 0 if tries == 1 else self.settings.compute.minute / 12
            self._queue_confirmation(vm, Priority.CONFIRMATION, clock() + pause, tries + 1)


def _has_key(source: Source, reading: Reading) -> bool:
    return source.key_attribute in reading.values and not (reading.proof and reading.proof.fault)


def _needs_proof(vm: Tracked, reading: Reading, priority: Priority) -> bool:
    """Another process can put an attribute back as it was, so a request always reads the port."""
    if not vm.proof_demanded:
        return False
    doubtful = vm.proof_fault or vm.proof_digest is None or reading.digest != vm.read_digest
    return priority <= Priority.REQUESTED or bool(doubtful and (reading.values or vm.published_at))
