"""Polls one project for as long as this replica holds its lease."""

import asyncio
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from apscheduler.schedulers.asyncio import AsyncIOScheduler

from broker.instances import settings_changes, source_health, tracking
from broker.model import instance_ref
from broker.pollers.budget import Tier
from broker.pollers.clock import clock
from broker.pollers.compute import Compute
from broker.pollers.context import Context
from broker.pollers.discovery import Discovery
from broker.pollers.health import Health
from broker.pollers.open_requests import OpenRequests
from broker.pollers.reader import Reader
from broker.pollers.schedule import Target
from broker.runtime import poll_requests
from broker.runtime.jobs import HeldLease
from broker.runtime.poll_requests import Answer, PollRequest, Question

TIDY_SECONDS = 2


class ProjectPoller:
    """If a write fails, the poller ends, and a new one starts from what the database holds."""

    def __init__(
        self, compute: Compute, timer: AsyncIOScheduler, project: str, lease: HeldLease
    ) -> None:
        self._timer = timer
        self._demand = OpenRequests(on_answer=self._answer)
        self._context = Context(lease, compute, project, self._demand)
        self._visits = Reader(self._context)
        self._roster = self._visits.roster
        self._answers: dict[str, Answer] = {}

    async def run(self) -> None:
        context, runtime = self._context, self._context.lease.runtime
        async with asyncio.TaskGroup() as context.tasks:
            await self._load()
            with ExitStack() as stack:
                stack.enter_context(
                    runtime.listening(lambda changes: self._take_asks(changes.requests))
                )
                self._every(stack, context.settings.compute.list_seconds, context.listing_due.set)
                self._every(stack, TIDY_SECONDS, self._tidy)
                self._take_asks(await runtime.read(poll_requests.load, project=context.project))
                await Discovery(context, self._roster, self._visits.lookups).run()

    def handover(self) -> dict[str, Any]:
        return self._context.handover()

    async def _load(self) -> None:
        lease, project, began = self._context.lease, self._context.project, clock()
        settings_changed, faults = await lease.write(source_health.open_project, project)
        self._context.health = Health(faults)
        if settings_changed:
            await settings_changes.apply_settings(lease, project)
            await lease.write(source_health.settle_project, project)
        for vm in sorted(
            await lease.runtime.read(tracking.load, project), key=lambda vm: vm.started_at
        ):
            target = self._roster.track(vm, -math.inf)
            self._context.recent_reads.inherit(target, began)
            self._visits.plan(target)

    def _every(self, stack: ExitStack, seconds: float, action: Callable[[], None]) -> None:
        async def on_the_loop() -> None:
            action()

        stack.callback(self._timer.add_job(on_the_loop, "interval", seconds=seconds).remove)

    def _tidy(self) -> None:
        now = clock()
        # An ask that outlives its time was a prompt, or its replica died.
        self._take_asks({ask.id: None for ask in self._demand if ask.expires_at < now})
        self._context.tasks.create_task(self._visits.store_uneventful_reads())

    def _take_asks(self, asked: Mapping[str, PollRequest | None]) -> None:
        for request_id, ask in asked.items():
            old = self._demand.question(request_id)
            if ask is None:
                self._demand.remove(request_id)
                if old:
                    self._replan(old)
            elif ask.project == self._context.project and ask.question != old:
                self._demand.add(ask, clock())
                self._replan(old or Question())
                self._prompt(ask.question)

    def _prompt(self, question: Question) -> None:
        if question.handle:
            targets = self._targets(question)
            if question.read and targets and targets[-1].vm.selected:
                targets[-1].prompted = True  # its look-up follows the read
            else:
                self._visits.lookups.schedule(question.zone, question.handle, Tier.PROMPT, clock())
        self._replan(question)

    def _replan(self, question: Question) -> None:
        zone, handle = question.zone, question.handle
        if handle and not self._demand.about(zone, handle) and not self._targets(question):
            self._context.lane(zone).cancel((zone, handle))
        for target in self._targets(question):
            self._visits.plan(target)

    def _targets(self, question: Question) -> list[Target]:
        refs = [
            *question.lacking,
            instance_ref(self._context.project, question.zone, question.handle),
        ]
        by_ref = [self._roster.by_ref[ref] for ref in refs if ref in self._roster.by_ref]
        return by_ref + self._roster.named(question.zone, question.handle)

    def _answer(self, request_id: str, answer: Answer) -> None:
        if not self._answers:
            self._context.tasks.create_task(self._send_answers())
        self._answers[request_id] = answer

    async def _send_answers(self) -> None:
        answers, self._answers = self._answers, {}
        await self._context.lease.write(poll_requests.answer, answers)
