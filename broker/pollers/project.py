"""Polls one project for as long as this replica has its lease. The parts are put together here."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from broker.instances import settings_changes, source_health, tracking
from broker.pollers.batch_lookups import BatchLookups
from broker.pollers.budget import Priority
from broker.pollers.calls import Calls
from broker.pollers.clock import clock, moved, stepped
from broker.pollers.compute import Compute
from broker.pollers.discovery import Discovery
from broker.pollers.fleet_members import FleetMembers
from broker.pollers.health import Health
from broker.pollers.known_vms import KnownVms
from broker.pollers.lookups import Lookups
from broker.pollers.open_requests import OpenRequests
from broker.pollers.reader import Reader
from broker.pollers.recent_reads import RecentReads
from broker.runtime import poll_requests, queries
from broker.runtime.jobs import HeldLease
from broker.runtime.poll_requests import Answer, PollRequest, Question

TIDY_SECONDS = 2


class ProjectPoller:
    """If a write fails, the poller ends, and a new one starts from what the database holds."""

    def __init__(self, compute: Compute, project: str, lease: HeldLease) -> None:
        settings, minute = lease.runtime.settings, lease.runtime.settings.compute.minute
        inherited = moved(lease.claim.handover, -stepped())
        self._project = project
        self._lease = lease
        self._tasks = asyncio.TaskGroup()
        self._listing_due = asyncio.Event()
        self._answers: dict[str, Answer] = {}
        self._requests = requests = OpenRequests(on_answer=self._answer)
        self._vms = vms = KnownVms(lease, requests, lambda vm: self._reader.plan(vm))
        self._health = Health(lease, project, requests, vms.count_by_zone)
        self._calls = calls = Calls(compute, project, lease, self._health, self._tasks, inherited)
        self._recent_reads = RecentReads(inherited, minute)
        self._lookups = lookups = Lookups(calls, vms, requests, minute, self._listing_due.set)
        self._batches = batches = BatchLookups(calls, vms, minute)
        self._reader: Reader = Reader(
            settings, calls, vms, lookups, batches, requests, self._recent_reads
        )
        self._discovery = Discovery(lease, calls, vms, lookups, batches, requests)
        self._fleets = FleetMembers(
            lease.runtime, calls, vms, lookups, requests, self._listing_due.set
        )

    async def run(self) -> None:
        runtime, settings = self._lease.runtime, self._lease.runtime.settings.compute
        async with self._tasks:
            await self._load()
            self._tasks.create_task(self._fleets.run())
            self._tasks.create_task(self._batches.run())
            self._tasks.create_task(_every(settings.list_seconds, self._listing_due.set))
            self._tasks.create_task(_every(settings.minute / 6, self._store_uneventful_reads))
            self._tasks.create_task(_every(TIDY_SECONDS, self._drop_expired_requests))
            with runtime.listening(lambda changes: self._take(changes.requests)):
                self._take(await runtime.read(poll_requests.load, project=self._project))
                while True:
                    self._listing_due.clear()
                    await self._discovery.list_project()
                    await self._retest_faults()
                    await asyncio.sleep(min(settings.list_seconds / 2, 1))
                    await self._listing_due.wait()

    def handover(self) -> dict[str, Any]:
        now = clock()
        return moved(self._calls.handover(now) | self._recent_reads.handover(now), stepped())

    async def _load(self) -> None:
        lease, project, began = self._lease, self._project, clock()
        outdated, self._health.faults = await lease.write(source_health.open_project, project)
        if outdated:
            await settings_changes.apply_settings(lease, project)
            await lease.write(source_health.settle_project, project)
        stored = await lease.runtime.read(tracking.load, project)
        for vm in stored:
            self._vms.track(vm, self._recent_reads.restore(vm.ref, vm.read_at - stepped(), began))
        for some in queries.chunks(stored):
            for vm in some:
                self._reader.plan(vm)
            await asyncio.sleep(0)  # or a large fleet would keep the leases from being renewed

    async def _retest_faults(self) -> None:
        """Only a call that works clears its fault, and some calls are rarely made."""
        vm = next(iter(self._vms.by_ref.values()), None)
        if vm is None:
            await self._health.succeeded("get")
            await self._health.succeeded("getGuestAttributes")
        elif "get" in self._health.faults:
            self._lookups.schedule(vm.zone, vm.instance_id, Priority.AWAITED, clock())

    def _drop_expired_requests(self) -> None:
        # Nobody withdraws a refresh request, or the wait of a replica that crashed.
        self._take({request.id: None for request in self._requests if request.expires_at < clock()})

    def _store_uneventful_reads(self) -> None:
        self._tasks.create_task(self._reader.store_uneventful_reads())

    def _take(self, requests: Mapping[str, PollRequest | None]) -> None:
        """Act on requests that are new or changed. None stands for one that was withdrawn."""
        for request_id, request in requests.items():
            old = self._requests.question(request_id)
            if request is None:
                self._requests.remove(request_id)
                self._replan(old or Question())
            elif request.project == self._project and request.question != old:
                self._requests.add(request, clock())
                self._replan(old or Question())
                self._serve(request.question)
                self._replan(request.question)
                if request.question.round > request.answer.round:
                    self._fleets.confirm_for(request_id)

    def _serve(self, question: Question) -> None:
        """Read the VM, which has it looked up afterwards too, or only look it up."""
        refs = self._lookups.known(question.zone, question.handle)
        if question.read and refs and self._vms.by_ref[refs[-1]].selected:
            state = self._vms.read_states[refs[-1]]
            minute = self._lease.runtime.settings.compute.minute
            if not (question.signing_in and state.is_key_on_its_way(clock(), minute)):
                state.request(signing_in=question.signing_in)
        elif question.handle:
            unlisted = Priority.GUESSED if question.signing_in else Priority.UNKNOWN
            priority = Priority.REQUESTED if refs else unlisted
            self._lookups.schedule(question.zone, question.handle, priority, clock())

    def _replan(self, question: Question) -> None:
        refs = self._lookups.known(question.zone, question.handle)
        if question.handle and not refs:
            self._lookups.cancel_unless_requested(question.zone, question.handle)
        for ref in (*question.lacking, *refs):
            if vm := self._vms.by_ref.get(ref):
                self._reader.plan(vm)

    def _answer(self, request_id: str, answer: Answer) -> None:
        if not self._answers:
            self._tasks.create_task(self._send_answers())
        self._answers[request_id] = answer

    async def _send_answers(self) -> None:
        answers, self._answers = self._answers, {}
        await self._lease.write(poll_requests.answer, answers)


async def _every(seconds: float, action: Callable[[], None]) -> None:
    while True:
        await asyncio.sleep(seconds)
        action()
