"""Says when a region's next call may be made. It does no I/O, and is told the time."""

import math
from collections import Counter, deque
from collections.abc import Collection
from enum import IntEnum
from typing import Any, NamedTuple

from broker.instances.sources import Spending

# Calls reach Google a little unevenly, so a minute is counted slightly long.
WINDOW_MINUTES = 61 / 60
HISTORY_SECONDS = 3600
# The part of the budget that all calls together may run ahead of the even pace.
MOST_AT_ONCE = 0.25
# The part that is kept for deletion checks alone, and again for confirmations alone.
RESERVED = 0.02


class Priority(IntEnum):
    """The order in which calls are served."""

    DELETION = 1  # checking whether a VM that is no longer listed is gone
    CONFIRMATION = 2  # checking which VM a changed value came from
    SIGNING_IN = 3  # a VM that has no key yet, and whose minion is trying to sign in
    REQUESTED = 4  # a known VM with a refresh request or a new wait
    RECHECK = 5  # a VM with a key that exists but isn't listed, such as one that lost its labels
    KEYLESS = 6  # a VM that is booting or waited for, and has no key yet
    BOOTING = 7  # the same, once it has a key
    UNKNOWN = 8  # a name that a caller gave, and no listing has shown
    AWAITED = 9  # a member that a wait for a fleet still needs
    SIGNAL = 10  # the serial port of a VM that is waited for, which tells when to read the VM
    EXPECTED = 11  # a booting VM that nobody waits for, and whose minion is going to sign in
    SETTLED = 12  # a VM that nobody expects to change
    GUESSED = 13  # a name from the id of a minion that signs in, which anyone can make up


class Share(NamedTuple):
    """What one priority may spend, whatever else is due. The numbers are parts of the budget."""

    per_minute: float
    burst: float
    # It stops when all calls together have spent this much, which keeps the rest for others.
    ceiling: float
    # Past its share, it goes on as a routine call while nothing down to this priority is due.
    yields_to: Priority | None


SHARES = {
    Priority.DELETION: Share(0.25, 0.1, 0.96, Priority.KEYLESS),
    Priority.CONFIRMATION: Share(0.25, 0.1, 0.96, Priority.KEYLESS),
    Priority.SIGNING_IN: Share(0.5, 1 / 6, 0.95, Priority.SIGNING_IN),
    Priority.REQUESTED: Share(0.5, 1 / 6, 0.93, Priority.SETTLED),
    Priority.RECHECK: Share(0.2, 0.02, 0.9, Priority.SETTLED),
    Priority.UNKNOWN: Share(0.15, 0.05, 0.9, None),
    Priority.SIGNAL: Share(0.3, 0.02, 0.8, None),
    # Calls count for a minute, so these must stop early to leave the minions' sign-ins any.
    Priority.EXPECTED: Share(0.55, 0.05, 0.55, None),
    Priority.SETTLED: Share(0.5, 0.01, 0.75, None),
    Priority.GUESSED: Share(0.05, 0.025, 0.9, None),
}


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

    Priorities without a share are routine. Together they are paced, and leave a tenth of the
    minute free, so that an urgent call can go at once.
    """

    def __init__(self, limit: int, minute: float) -> None:
        self._limit = limit
        self._minute = minute
        self._all = Meter(0.9 * limit, minute)
        self._meters = {p: Meter(share.per_minute * limit, minute) for p, share in SHARES.items()}
        self._paused_until = -math.inf
        self._pause = 0.0
        self._holding_back_until = -math.inf
        self._by_minute: Counter[int] = Counter()
        self._assumed_at: set[float] = set()
        self._total = 0
        self._quota_errors = 0

    def free_at(self, priority: Priority, now: float, due: Collection[Priority] = ()) -> float:
        """From when a call may be made. `due` has the priorities of the calls that are waiting."""
        limit, every = self._limit, self._all
        ceiling = 0.9 * limit if now < self._holding_back_until else limit
        free = routine = max(every.under(0.9 * ceiling), every.paced(limit / 10))
        if share := SHARES.get(priority):
            own = self._meters[priority]
            free = max(own.under(share.per_minute * limit), own.paced(share.burst * limit))
            free = max(
                free, every.under(share.ceiling * ceiling), every.paced(MOST_AT_ONCE * limit)
            )
            if priority <= Priority.CONFIRMATION:
                free = min(free, max(own.under(RESERVED * limit), every.under(ceiling)))
            if share.yields_to and not any(priority < other <= share.yields_to for other in due):
                free = min(free, routine)
        if priority is Priority.SETTLED:  # leave a burst for VMs that boot together
            free = max(free, every.paced(limit / 50))
            if Priority.EXPECTED in due:  # or these would keep the minute above that one's ceiling
                free = max(free, every.under(SHARES[priority].per_minute * ceiling))
        return max(free, self._paused_until)

    def has_spare(self, priority: Priority, now: float) -> bool:
        """Whether to make a call that could be saved. A crowd needs its share for other calls."""
        own = self._meters.get(priority)
        crowded = own and own.paced(self._limit / 30) > now
        return self.free_at(Priority.KEYLESS if crowded else priority, now) <= now

    def spend(self, priority: Priority, now: float) -> None:
        self._all.add(now)
        if priority in self._meters:
            self._meters[priority].add(now)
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

    def assume(self, calls: int, at: float) -> None:
        """Count calls that may have been made in this region without being recorded here."""
        self._assumed_at.add(at)
        left = self._limit - sum(time > at - self._minute for time in self._all.times)
        self._all.times = deque(sorted([*self._all.times, *[at] * min(left, calls)]))

    def assume_unreported(self, until: float) -> None:
        """After a crash, assume that the previous poller made calls that it never recorded."""
        # The most at once, the reserves, and what the even pace allows between two reports.
        self.assume(self._limit // 3, until)

    def _made(self) -> list[float]:
        # Assumed calls are not handed on, or a few crashes in a row would stop all polling.
        return [time for time in self._all.times if time not in self._assumed_at]
