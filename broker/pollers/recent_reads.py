"""Hands each VM's recent reads on to the next poller, so that the VM's limit on reads holds."""

from collections.abc import Mapping
from typing import Any

from broker.pollers.budget import WINDOW_MINUTES
from broker.pollers.read_state import EARLY_READS_A_MINUTE, REGULAR_READS_A_MINUTE, ReadState
from broker.runtime.jobs import RENEW_SECONDS
from broker.store.leases import ABANDONED_AT


class RecentReads:
    def __init__(self, handover: Mapping[str, Any], minute: float) -> None:
        self._minute = minute
        # By ref: the time of the last read, and then those of the early ones.
        self._inherited: dict[str, list[float]] = handover.get("reads", {})
        self._abandoned_at: float = handover.get(ABANDONED_AT, 0)
        self._assumed: tuple[float, ...] = ()
        self._lately_read: dict[str, ReadState] = {}

    def note(self, ref: str, state: ReadState) -> None:
        self._inherited = {}  # reads begin only once every VM has been restored
        self._lately_read[ref] = state

    def restore(self, ref: str, read_at: float, now: float) -> ReadState:
        last_read, *early = self._inherited.get(ref, [0])
        early_reads = tuple(min(time, now) for time in early)
        # A poller that crashed went on until its next report was due, and may have read any VM.
        unreported = min(self._abandoned_at + RENEW_SECONDS, now)
        if unreported > max((now - self._minute * WINDOW_MINUTES, *early_reads)):
            early_reads = self._assumed = (unreported,) * EARLY_READS_A_MINUTE
        state = self._lately_read[ref] = ReadState(min(max(last_read, read_at), now), early_reads)
        return state

    def handover(self, now: float) -> dict[str, Any]:
        """Only the reads that still delay a next one, so that it stays small in a large fleet."""
        early_since = now - self._minute * WINDOW_MINUTES
        regular_since = now - self._minute / REGULAR_READS_A_MINUTE
        self._lately_read = {
            ref: state
            for ref, state in self._lately_read.items()
            if state.reading
            or state.last_read > regular_since
            or ((early := state.early_reads) and early[-1] > early_since and early != self._assumed)
        }
        reads = {
            ref: [now if state.reading else max(state.last_read, 0), *state.early_reads]
            for ref, state in self._lately_read.items()
        }
        return {"reads": self._inherited | reads, ABANDONED_AT: self._abandoned_at}
