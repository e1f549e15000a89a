"""Callers take turns at the database, so that one with many requests can't keep others waiting.

Threads share one interpreter, so a flood slows even the work that it doesn't queue with. A caller
whose requests pile up therefore also gives way to the broker's jobs and to other callers.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar

TRIPS_AT_ONCE = 2
# At most this long for each step, so that a busy broker still serves a busy caller.
GIVE_WAY_SECONDS = 0.1
# Work that has just had a trip is likely to need another.
LINGER_SECONDS = 0.005
# A caller with more trips waiting than this is flooding the broker. It keeps out of the way for
# longer after another caller's request, which covers the calls to Compute that the request causes.
FLOOD_TRIPS = 32
FLOOD_LINGER_SECONDS = 0.25
# It also rests after each trip, for this many times the trip's length.
FLOOD_REST = 5

JOBS = "the broker's jobs"
# Stands for the requests of several callers in one trip. It neither gives way nor is given way to.
BATCH = "a batch"

# Whom this task works for.
caller: ContextVar[str] = ContextVar("caller", default=JOBS)


class Turns:
    def __init__(self) -> None:
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(TRIPS_AT_ONCE)
        )
        # By caller: all its trips, and those under way that did not have to queue.
        self._trips: Counter[str] = Counter()
        self._unqueued: Counter[str] = Counter()
        # Whose unqueued trip ended last, and when: of all, and of those for a request.
        self._last = self._last_request = (JOBS, float("-inf"))

    @asynccontextmanager
    async def take(self) -> AsyncIterator[bool]:
        """Gives whether the trip had to queue."""
        name = caller.get()
        if name == BATCH:
            yield False
            return
        turn = asyncio.Semaphore() if name == JOBS else self._turns[name]
        queued = turn.locked()
        self._trips[name] += 1
        self._unqueued[name] += not queued
        try:
            async with turn:
                if queued:
                    await self.give_way(name)
                began = time.monotonic()
                yield queued
                if self._trips[name] > FLOOD_TRIPS and name != JOBS:
                    # Its next trip waits, since a trip that has begun can't give way to anything.
                    await asyncio.sleep(min(FLOOD_REST * (time.monotonic() - began), 1))
        finally:
            self._trips[name] -= 1
            if not queued:
                self._unqueued[name] -= 1
                self._last = (name, time.monotonic())
                if name != JOBS:
                    self._last_request = self._last

    async def give_way(self, name: str) -> None:
        deadline = time.monotonic() + GIVE_WAY_SECONDS
        while time.monotonic() < deadline:
            if not self._others_are_busy(name):
                return
            await asyncio.sleep(LINGER_SECONDS)

    def _others_are_busy(self, name: str) -> bool:
        def within(seconds: float, last: tuple[str, float]) -> bool:
            return last[0] != name and time.monotonic() < last[1] + seconds

        return (
            self._unqueued.total() > self._unqueued[name]
            or within(LINGER_SECONDS, self._last)
            or (
                self._trips[name] > FLOOD_TRIPS and within(FLOOD_LINGER_SECONDS, self._last_request)
            )
        )
