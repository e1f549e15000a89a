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
        # The trips under way that did not have to queue, by caller.
        self._prompt: Counter[str] = Counter()
        self._last_prompt = (JOBS, float("-inf"))

    @asynccontextmanager
    async def take(self) -> AsyncIterator[bool]:
        """Gives whether the trip had to queue."""
        name = caller.get()
        if name == BATCH:
            yield False
            return
        turn = asyncio.Semaphore() if name == JOBS else self._turns[name]
        queued = turn.locked()
        async with turn:
            if queued:
                await self.give_way(name)
                yield True
                return
            self._prompt[name] += 1
            try:
                yield False
            finally:
                self._prompt[name] -= 1
                self._last_prompt = (name, time.monotonic())

    async def give_way(self, name: str) -> None:
        deadline = time.monotonic() + GIVE_WAY_SECONDS
        while (now := time.monotonic()) < deadline:
            last, ended_at = self._last_prompt
            lingers = last != name and now < ended_at + LINGER_SECONDS
            if not lingers and self._prompt.total() == self._prompt[name]:
                return
            await asyncio.sleep(LINGER_SECONDS)
