"""The state machine for reading one VM's attributes. It does no I/O, and is told the time.

    idle --start--> reading --end--> idle
                       |
                       +--found_change--> unconfirmed --settle--> idle

A read goes by name, and names are reused. So a change stays unconfirmed until a later call shows
which VM has the name. Meanwhile the VM is read again only if somebody requests it.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from broker.config import Source
from broker.instances.facts import Reading
from broker.pollers import readings
from broker.pollers.budget import WINDOW_MINUTES, Priority

# Google allows a VM ten queries a minute, and the guest needs some. We take at most eight:
REGULAR_READS_A_MINUTE = 6
EARLY_READS_A_MINUTE = 2
# A minion that goes on signing in, while its VM shows no key, is no longer a sign of one.
URGENT_SIGN_INS = 3


class Change(NamedTuple):
    """Attributes that differ from the stored ones, and the name and time of their read."""

    reading: Reading
    name: str
    began: float
    ended: float
    # Whether it holds a minion key, with its proof where that is demanded.
    has_key: bool = False


class ReadState:
    """Others may look at the fields. Only these methods change them."""

    def __init__(self, last_read: float = -math.inf, early_reads: tuple[float, ...] = ()) -> None:
        self.reading = False
        # The priority at which somebody wants a fresh read.
        self.requested: Priority | None = None
        self._only_for_sign_in = False
        self._sign_in_reads = 0
        self._key_stored_at = -math.inf
        self.unconfirmed: Change | None = None
        # How many reads in a row have failed.
        self.failures = 0
        # When the last read ended, however it went, and the last few that were made early.
        self.last_read = last_read
        self.early_reads = early_reads
        # An oversized VM's essential attributes are read one by one, and collected here.
        self.parts: dict[str, str | None] | None = None

    def free_at(self, minute: float, *, early: bool) -> float:
        """When the VM's limit allows another read. An early one needn't keep to the even pace."""
        regular = max((self.last_read, *self.early_reads)) + minute / REGULAR_READS_A_MINUTE
        if not early:
            return regular
        if len(self.early_reads) < EARLY_READS_A_MINUTE:
            return -math.inf
        return min(regular, self.early_reads[0] + minute * WINDOW_MINUTES)

    def is_key_on_its_way(self, now: float, minute: float) -> bool:
        """A minion goes on signing in until its key is on the master. That needs no other read."""
        confirming = self.unconfirmed is not None and self.unconfirmed.has_key
        return confirming or now < self._key_stored_at + minute / 20

    def request(self, *, signing_in: bool = False) -> None:
        """Somebody wants a fresh read. One that is already under way doesn't count."""
        self._only_for_sign_in = signing_in and (self._only_for_sign_in or not self.requested)
        if signing_in and self._sign_in_reads < URGENT_SIGN_INS:
            self.requested = Priority.SIGNING_IN
        self.requested = self.requested or Priority.REQUESTED

    def start(self, source: Source) -> str | None:
        """Returns the one attribute to read, or None to read them all."""
        self._sign_in_reads += self.requested is Priority.SIGNING_IN
        self.reading, self.requested, self._only_for_sign_in = True, None, False
        if self.parts is None:
            return None
        return next(path for path in readings.essentials(source) if path not in self.parts)

    def count_call(self, began: float, ended: float, minute: float) -> None:
        if began < self.free_at(minute, early=False):
            self.early_reads = (*self.early_reads, ended)[-EARLY_READS_A_MINUTE:]
        self.last_read = ended

    def failed(self, retry: Priority | None = None) -> None:
        """With `retry`, the first failure in a row is tried again at once."""
        self.failures += 1
        if self.failures == 1:
            self.requested = self.requested or retry

    def answered(
        self, source: Source, path: str | None, values: Mapping[str, str] | None
    ) -> Reading | None:
        """Takes None for a reply that was too large. Returns None while parts are left to read."""
        self.failures = 0
        if self.parts is None or path is None:
            self.parts = {} if values is None else None
            return None if values is None else readings.of(source, values)
        self.parts[path] = values.get(path) if values else None
        if len(self.parts) < len(readings.essentials(source)):
            return None
        parts, self.parts = self.parts, None
        found = {path: value for path, value in parts.items() if value is not None}
        return readings.of(source, found, oversized=True)

    def found_change(self, change: Change) -> None:
        self.unconfirmed = change
        if change.has_key and self._only_for_sign_in:
            self.requested = None
        if change.reading.proof and not change.reading.proof.fault:
            self._sign_in_reads = 0  # root may rotate the key again

    def stored(self, change: Change, now: float) -> None:
        if change.has_key:
            self._key_stored_at = now
        self.settle(change)

    def settle(self, change: Change | None) -> None:
        """The change was stored or discarded. A newer one, found meanwhile, stays unconfirmed."""
        if self.unconfirmed is change:
            self.unconfirmed = None

    def end(self) -> None:
        self.reading = False
