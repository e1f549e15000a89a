"""Says when a region's next call may be made. It does no I/O, and is told the time."""

import math
from collections import Counter, deque
from enum import IntEnum
from typing import Any

from broker.instances.sources import Spending

# Calls reach Google a little unevenly, so a minute is counted slightly long.
WINDOW_MINUTES = 61 / 60
HISTORY_SECONDS = 3600


class Priority(IntEnum):
    """The order in which calls are served."""

    REQUESTED = 1  # for a refresh request or a new wait
    KEYLESS = 2  # a VM that is booting or waited for, and has no key yet
    BOOTING = 3  # the same, once it has a key
    AWAITED = 4  # a member that a wait for a fleet still needs
    SETTLED = 5  # a VM that nobody expects to change


class Meter:
    """Counts the calls of the last minute, and how far they are ahead of an even pace."""

    def __init__(self, per_minute: float, minute: float) -> None:
        self.times: deque[float] = deque()
        self._window = minute * WINDOW_MINUTES
        self._gap = self._window / per_minute
        self._drained_at = -math.inf

    def add(self, now: float) -> None:
        while self.times and self.times[0] <= now - self._window:
            self.times.popleft()
        self.times.append(now)
        self._drained_at = max(self._drained_at, now) + self._gap

    def under(self, limit: float) -> float:
        """From when one more call leaves at most `limit` in the minute."""
        allowed = max(1, int(limit))
        return self.times[-allowed] + self._window if len(self.times) >= allowed else -math.inf

    def paced(self, burst: float) -> float:
        """From when one more call runs at most `burst` calls ahead of the even pace."""
        return self._drained_at - self._gap * (max(1, burst) - 1)


class Budget:
    """The calls of one project and region.

    Routine calls are paced and leave a tenth of the minute free, so a requested one can go at once.
    Reads of settled VMs stop sooner still, which leaves a burst for VMs that boot together.
    """

    def __init__(self, limit: int, minute: float) -> None:
        self._limit = limit
        self._minute = minute
        self._all = Meter(0.9 * limit, minute)
        self._halves = {p: Meter(limit / 2, minute) for p in (Priority.REQUESTED, Priority.SETTLED)}
        self._paused_until = -math.inf
        self._pause = 0.0
        self._holding_back_until = -math.inf
        self._by_minute: Counter[int] = Counter()
        self._assumed_at: float | None = None
        self._total = 0
        self._quota_errors = 0

    def free_at(self, priority: Priority, now: float, *, others_due: bool = True) -> float:
        limit, every = self._limit, self._all
        ceiling = 0.9 * limit if now < self._holding_back_until else limit
        routine = max(every.under(0.9 * ceiling), every.paced(limit / 10))
        if priority is Priority.REQUESTED:
            half = self._halves[priority]
            free = max(every.under(ceiling), half.under(limit / 2), half.paced(limit / 6))
            free = free if others_due else min(free, routine)
        elif priority is Priority.SETTLED:
            half = self._halves[priority]
            yielding = max(every.under(0.75 * ceiling), every.paced(limit / 50))
            free = max(yielding, half.under(limit / 2), half.paced(limit / 100))
        else:
            free = routine
        return max(free, self._paused_until)

    def spend(self, priority: Priority, now: float) -> None:
        self._all.add(now)
        if priority in self._halves:
            self._halves[priority].add(now)
        self._by_minute[int(now // 60) * 60] += 1
        self._total += 1

    def slow_down(self, now: float) -> None:
        """Pause after a quota error. Other tools share the quota, which refills each minute."""
        self._quota_errors += 1
        if now >= self._paused_until:
            calm = now - self._paused_until > self._minute
            self._pause = self._minute / 30 if calm else min(2 * self._pause, self._minute / 4)
            self._paused_until = now + self._pause

    def spending(self, now: float) -> Spending:
        for old in [minute for minute in self._by_minute if minute < now - HISTORY_SECONDS]:
            del self._by_minute[old]
        return {
            "last_minute": sum(time > now - self._minute for time in self._made()),
            "total": self._total,
            "quota_errors": self._quota_errors,
            "by_minute": sorted(self._by_minute.items()),
        }

    def recent(self) -> list[tuple[int, int]]:
        """The last minute's calls by the second, rounded up so that they count for longer."""
        return sorted(Counter(map(math.ceil, self._made())).items())

    def inherit(self, spending: dict[str, Any], recent: list[list[int]], now: float) -> None:
        """Count the previous poller's calls. It may have made a few more, so hold back a minute."""
        for second, count in recent:
            self._all.times.extend([min(second, now)] * count)
            if second > now - self._minute:
                self._holding_back_until = now + self._minute
        self._by_minute.update(dict(spending["by_minute"]))
        self._total, self._quota_errors = spending["total"], spending["quota_errors"]

    def assume_unreported(self, until: float) -> None:
        """After a crash, assume that the previous poller made calls that it never recorded."""
        self._assumed_at, times = until, self._all.times
        left = self._limit - sum(time > until - self._minute for time in times)
        self._all.times = deque(sorted([*times, *[until] * min(left, self._limit // 3)]))

    def _made(self) -> list[float]:
        # Assumed calls are not handed on, or a few crashes in a row would stop all polling.
        return [time for time in self._all.times if time != self._assumed_at]
