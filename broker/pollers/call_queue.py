"""Starts one region's calls, by priority and then by due time, as fast as its budget allows."""

import asyncio
import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, NamedTuple

from broker.pollers.budget import Budget, Priority

# Calls under way at once, so that a zone which hangs keeps no other waiting.
MAX_CALLS_IN_A_ZONE = 32
# Priorities down to each of these get as many again, so that hung reads don't block them.
_MORE_SLOTS = (Priority.CONFIRMATION, Priority.REQUESTED)

Call = Callable[[Priority], Coroutine[Any, Any, object]]


class _Entry(NamedTuple):
    due: float
    serial: int
    key: Hashable
    zone: str
    priority: Priority
    call: Call


class CallQueue:
    def __init__(
        self, budget: Budget, clock: Callable[[], float], may_call: Callable[[], bool]
    ) -> None:
        self.budget = budget
        self._clock = clock
        self._may_call = may_call
        self._entries: dict[Hashable, _Entry] = {}
        # A replaced entry stays in its heap until it comes to the top.
        self._heaps: defaultdict[tuple[Priority, str], list[_Entry]] = defaultdict(list)
        self._serials = itertools.count()
        self._in_flight: Counter[str] = Counter()
        self._changed = asyncio.Event()

    def schedule(
        self, key: Hashable, zone: str, priority: Priority, due: float, call: Call
    ) -> None:
        """Replaces whatever was scheduled under `key`."""
        old = self._entries.get(key)
        if old and old.priority is priority and (old.due == due or old.due <= due <= self._clock()):
            return  # it keeps its place in the queue
        self._entries[key] = entry = _Entry(due, next(self._serials), key, zone, priority, call)
        heapq.heappush(self._heaps[priority, zone], entry)
        self._changed.set()

    def advance(self, key: Hashable, zone: str, priority: Priority, due: float, call: Call) -> None:
        """Like `schedule`, unless that would put off what is scheduled already."""
        old, now = self._entries.get(key), self._clock()
        if old is None or (max(due, now), priority) < (max(old.due, now), old.priority):
            self.schedule(key, zone, priority, due, call)

    async def wait_for_slot(self, priority: Priority, *, first: bool = False) -> None:
        """Wait until one call may be made, for a caller that makes it itself."""
        granted = asyncio.Event()

        async def grant(_: Priority) -> None:
            granted.set()

        self.schedule(granted, "", priority, 0 if first else self._clock(), grant)
        await granted.wait()

    def cancel(self, key: Hashable) -> None:
        self._entries.pop(key, None)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as calls:
            while True:
                self._changed.clear()
                now = self._clock()
                entry, start_at = self._next(now) if self._may_call() else (None, now + 0.1)
                if entry:
                    del self._entries[entry.key]
                    self.budget.spend(entry.priority, now)
                    self._in_flight[entry.zone] += 1
                    calls.create_task(self._make(entry))
                    await asyncio.sleep(0)
                    continue
                pause = min(max(start_at - now, 0.002), 60)
                timer = asyncio.get_running_loop().call_later(pause, self._changed.set)
                await self._changed.wait()
                timer.cancel()

    async def _make(self, entry: _Entry) -> None:
        try:
            await entry.call(entry.priority)
        finally:
            self._in_flight[entry.zone] -= 1
            self._changed.set()

    def _next(self, now: float) -> tuple[_Entry | None, float]:
        """The call to make now, or else the time at which there may be one."""
        heads = sorted(self._heads(), key=lambda entry: (entry.priority, entry.due))
        due = {head.priority for head in heads if head.due <= now}
        soonest = math.inf
        for head in heads:
            start_at = max(head.due, self.budget.free_at(head.priority, now, due))
            if start_at <= now:
                return head, now
            soonest = min(soonest, start_at)
        return None, soonest

    def _heads(self) -> list[_Entry]:
        heads = []
        for (priority, zone), heap in list(self._heaps.items()):
            while heap and self._entries.get(heap[0].key) is not heap[0]:
                heapq.heappop(heap)
            most = MAX_CALLS_IN_A_ZONE * (1 + sum(priority <= last for last in _MORE_SLOTS))
            if not heap:
                del self._heaps[priority, zone]
            elif self._in_flight[zone] < most:
                heads.append(heap[0])
        return heads
