"""Carries each VM's limit on reads from one holder of a project to the next."""

from collections.abc import Mapping
from typing import Any

from broker.pollers.budget import WINDOW_MINUTES
from broker.pollers.schedule import EARLY_READS_A_MINUTE, REGULAR_READS_A_MINUTE, Target
from broker.runtime.jobs import RENEW_SECONDS
from broker.store.leases import ABANDONED_AT


class RecentReads:
    def __init__(self, handover: Mapping[str, Any], minute: float) -> None:
        self._minute = minute
        # By ref: the time of the last read, and then those of the early ones.
        self._inherited: dict[str, list[float]] = handover.get("reads", {})
        self._abandoned_at: float = handover.get(ABANDONED_AT, 0)
        self._assumed: tuple[float, ...] = ()
        # None until the poller has loaded its VMs.
        self._lately_read: set[Target] | None = None

    def note(self, target: Target) -> None:
        self._lately_read = self._lately_read or set()
        self._lately_read.add(target)

    def inherit(self, target: Target, now: float) -> None:
        self.note(target)
        tried_at, *early = self._inherited.get(target.vm.ref, [0])
        target.tried_at = min(max(tried_at, target.vm.read_at), now)
        target.early_reads = tuple(min(time, now) for time in early)
        # A holder that fell silent went on until its next report was due, and may have read any VM.
        unreported = min(self._abandoned_at + RENEW_SECONDS, now)
        if unreported > max((now - self._minute * WINDOW_MINUTES, *target.early_reads)):
            target.early_reads = self._assumed = (unreported,) * EARLY_READS_A_MINUTE

    def handover(self, now: float) -> dict[str, Any]:
        """Only what still bears on a next read, so that it stays small in a large fleet."""
        if self._lately_read is None:
            return {"reads": self._inherited, ABANDONED_AT: self._abandoned_at}
        early_since = now - self._minute * WINDOW_MINUTES
        regular_since = now - self._minute / REGULAR_READS_A_MINUTE
        self._lately_read = {
            target
            for target in self._lately_read
            if target.busy
            or target.tried_at > regular_since
            or (
                (early := target.early_reads) and early[-1] > early_since and early != self._assumed
            )
        }
        reads = {
            target.vm.ref: [now if target.busy else max(target.tried_at, 0), *target.early_reads]
            for target in self._lately_read
        }
        return {"reads": reads, ABANDONED_AT: self._abandoned_at}
