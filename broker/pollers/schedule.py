"""When each VM is read next, and at which tier. Pure: it is told the time."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from broker.config import Compute, Source
from broker.instances.facts import Reading
from broker.instances.tracking import Tracked
from broker.model import RUNNING, STOPPED
from broker.pollers.budget import WINDOW_MINUTES, Tier

# Google allows a VM ten queries a minute, and the guest needs some. We take at most eight:
REGULAR_READS_A_MINUTE = 6
EARLY_READS_A_MINUTE = 2
SILENT_MINUTES = 5


class Unconfirmed(NamedTuple):
    """Reads go by name, so a change waits until Compute shows that the name is still this VM's."""

    reading: Reading
    name: str
    began: float
    ended: float


@dataclass(slots=True, eq=False)
class Target:
    vm: Tracked
    # When the call that gave `vm`'s facts began.
    facts_at: float
    # When the last read ended, however it went.
    tried_at: float = -math.inf
    early_reads: tuple[float, ...] = ()
    failures: int = 0
    busy: bool = False
    prompted: bool = False
    unconfirmed: Unconfirmed | None = None
    # The attributes of an oversized VM that have been read one by one so far.
    piecemeal: dict[str, str | None] | None = None

    def free_at(self, minute: float, *, early: bool) -> float:
        regular = max((self.tried_at, *self.early_reads)) + minute / REGULAR_READS_A_MINUTE
        if not early:
            return regular
        if len(self.early_reads) < EARLY_READS_A_MINUTE:
            return -math.inf
        return min(regular, self.early_reads[0] + minute * WINDOW_MINUTES)

    def note_read(self, began: float, ended: float, minute: float) -> None:
        if began < self.free_at(minute, early=False):
            self.early_reads = (*self.early_reads, ended)[-EARLY_READS_A_MINUTE:]
        self.tried_at = ended


class Turn(NamedTuple):
    tier: Tier
    due: float


def next_read(
    target: Target, source: Source, compute: Compute, now: float, *, waited: bool, lacking: bool
) -> Turn | None:
    vm, minute = target.vm, compute.minute
    if target.busy or not vm.selected:
        return None
    if target.prompted:
        return Turn(Tier.PROMPT, max(now, target.free_at(minute, early=True)))
    if target.unconfirmed:
        return None

    unread = vm.read_at < vm.status_since
    if vm.status != RUNNING and not (vm.status in STOPPED and (unread or waited)):
        return None
    booting = not vm.ready and now - vm.started_at <= source.approve_within_seconds
    if waited or booting:
        tier = Tier.BOOTING if vm.has_key else Tier.KEYLESS
        silence = 0 if waited or lacking else now - max(vm.started_at, vm.published_at)
        # A sixth of a minute at five silent minutes, rising to a whole one at ten.
        pause = min(minute, max(0, silence - SILENT_MINUTES * minute) / SILENT_MINUTES)
    elif lacking:
        tier, pause = Tier.LACKING, 0
    else:
        tier, pause = Tier.SETTLED, compute.settled_seconds
    if target.failures:
        pause = min(
            minute * 2 ** min(target.failures, 8) / 24,
            minute if tier is Tier.SETTLED else minute / 3,
        )
    elif unread:
        pause = 0

    if target.piecemeal is not None and not target.failures:
        return Turn(tier, max(now, target.free_at(minute, early=True)))
    due = max(target.free_at(minute, early=False), target.tried_at + pause)
    return Turn(tier, max(due, min(vm.status_since, now)))
