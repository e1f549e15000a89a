"""Callers take turns at the database, so that one with many requests can't keep others waiting."""

import asyncio
from collections import defaultdict
from contextvars import ContextVar

TRIPS_AT_ONCE = 2

# Whose request this task serves. None for the broker's own work, which never waits for a turn.
caller: ContextVar[str | None] = ContextVar("caller", default=None)


class Turns:
    def __init__(self) -> None:
        self._by_caller: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(TRIPS_AT_ONCE)
        )

    def of_this_caller(self) -> asyncio.Semaphore | None:
        name = caller.get()
        return None if name is None else self._by_caller[name]
