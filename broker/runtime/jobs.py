"""Runs each job on whichever replica holds its lease."""

import asyncio
import secrets
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Concatenate, Protocol

import structlog

from broker.errors import Unavailable
from broker.runtime.clock_steps import ClockSteps
from broker.runtime.runtime import Runtime
from broker.store import leases, source_names
from broker.store.transaction import Snapshot, Transaction

RENEW_SECONDS = 2

log = structlog.get_logger()


class HeldLease:
    """A job's lease, from when this replica takes it until it loses it."""

    def __init__(self, runtime: Runtime, claim: leases.Claim, turns: asyncio.Lock) -> None:
        self.runtime = runtime
        self.claim = claim
        self.until = 0.0
        self._turns = turns

    @property
    def is_valid(self) -> bool:
        """False once another replica might have taken over. Check it before each outside call."""
        return time.monotonic() < self.until

    async def write[**P, R](
        self, change: Callable[Concatenate[Transaction, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Like `Runtime.write`, but raises `LeaseLost` and writes nothing after a takeover."""

        def fenced(tx: Transaction) -> R:
            leases.check(tx, self.claim)
            return change(tx, *args, **kwargs)

        # Jobs queue here, so that a request or a renewal waits behind one of their writes at most.
        async with self._turns:
            return await self.runtime.write(fenced)


class Job(Protocol):
    async def run(self) -> None:
        """Runs until it is cancelled. If it fails, it is built and run again."""

    def handover(self) -> dict[str, Any]:
        """What the next replica to run this job finds in its `claim.handover`."""


Jobs = Mapping[str, Callable[[HeldLease], Job]]


@dataclass(slots=True)
class _Running:
    lease: HeldLease
    job: Job
    task: asyncio.Task[None]


class JobRunner:
    def __init__(self, runtime: Runtime, jobs: Callable[[Snapshot], Jobs]) -> None:
        """`jobs` is called at each renewal, since some jobs depend on what is stored."""
        self._runtime = runtime
        self._find_jobs = jobs
        self._jobs: Jobs = {}
        self._clock_steps = ClockSteps()
        self._replica = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self._running: dict[str, _Running] = {}
        self._turns = asyncio.Lock()
        self._failing = False

    async def run(self) -> None:
        try:
            while True:
                try:
                    await self._renew()
                except Unavailable as error:
                    if not self._failing:
                        log.error("jobs paused until the database takes writes", cause=error.detail)
                    self._failing = True
                await asyncio.sleep(RENEW_SECONDS)
        finally:
            jobs = {name: running.job for name, running in self._running.items()}
            for name in jobs:
                await self._stop(name)
            handovers = {name: job.handover() for name, job in jobs.items()}
            with suppress(Unavailable):
                await self._runtime.write(leases.release, self._replica, handovers)

    async def _renew(self) -> None:
        began = time.monotonic()
        claims = await self._runtime.write(self._claim, self._handovers())
        if self._failing:
            log.info("jobs resumed")
        self._failing = False
        for name, running in list(self._running.items()):
            if running.task.done() or running.lease.claim not in claims:
                await self._stop(name)
        for claim in claims:
            if claim.name not in self._running:
                log.info("lease taken", lease=claim.name, epoch=claim.epoch)
                lease = HeldLease(self._runtime, claim, self._turns)
                job = self._jobs[claim.name](lease)
                self._running[claim.name] = _Running(lease, job, asyncio.create_task(job.run()))
            self._running[claim.name].lease.until = began + leases.TERM.total_seconds()

    def _claim(self, tx: Transaction, handovers: dict[str, dict[str, Any]]) -> list[leases.Claim]:
        source_names.record(tx)  # before a job of this replica can use a name in an event
        self._clock_steps.correct(tx)
        self._jobs = self._find_jobs(tx)
        if not self._runtime.database.backend.shared and not self._running:
            leases.release_all(tx)
        elif self._failing:
            leases.excuse_outage(tx)
        return leases.renew(tx, self._replica, list(self._jobs), handovers)

    async def _stop(self, name: str) -> None:
        running = self._running.pop(name)
        running.lease.until = 0
        running.task.cancel()
        [outcome] = await asyncio.gather(running.task, return_exceptions=True)
        if isinstance(outcome, Exception):
            _, unexpected = ExceptionGroup("", [outcome]).split((leases.LeaseLost, Unavailable))
            if unexpected:
                log.error("job failed", lease=name, exc_info=outcome)

    def _handovers(self) -> dict[str, dict[str, Any]]:
        return {name: running.job.handover() for name, running in self._running.items()}
