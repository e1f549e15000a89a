"""Decides when a VM is read next, and at which priority. It does no I/O."""

from broker.config import Settings
from broker.instances.tracking import Tracked
from broker.model import RUNNING, STOPPED, is_ready
from broker.pollers.budget import Priority
from broker.pollers.clock import stepped
from broker.pollers.read_state import ReadState

SILENT_MINUTES = 5

# A read's priority, and when it is due.
Slot = tuple[Priority, float]


def requested_read(vm: Tracked, state: ReadState, minute: float, now: float) -> Slot | None:
    if state.reading or not (state.requested and vm.selected):
        return None
    return state.requested, max(now, state.free_at(minute, early=True))


def routine_read(
    vm: Tracked, state: ReadState, settings: Settings, now: float, *, waited: bool, lacking: bool
) -> Slot | None:
    """`waited`: a wait is open for this VM alone. `lacking`: a wait for a fleet still needs it."""
    source, minute = settings.source(vm.source), settings.compute.minute
    if state.reading or state.unconfirmed or not (vm.selected and source):
        return None
    if vm.status != RUNNING and not (vm.status in STOPPED and (vm.unread or waited)):
        return None
    today = now + stepped()  # the stored times are by the system's clock
    young = today - vm.started_at <= source.approve_within_seconds
    if waited or (young and (vm.proof_fault or not is_ready(vm.guest_status))):
        priority = Priority.BOOTING if vm.has_key else Priority.KEYLESS
        if vm.salt_master and not (waited or lacking):
            priority = Priority.EXPECTED
        silence = 0 if waited or lacking else today - max(vm.started_at, vm.published_at)
        # A sixth of a minute at five silent minutes, rising to a whole one at ten.
        pause = min(minute, max(0, silence - SILENT_MINUTES * minute) / SILENT_MINUTES)
    elif lacking:
        priority, pause = Priority.AWAITED, 0
    else:
        priority, pause = Priority.SETTLED, settings.compute.settled_seconds
    if state.failures:
        longest = minute if priority is Priority.SETTLED else minute / 3
        pause = min(minute * 2 ** min(state.failures, 8) / 24, longest)
    elif state.parts is not None:
        return priority, max(now, state.free_at(minute, early=True))
    elif vm.unread:
        pause = 0
    due = max(state.free_at(minute, early=False), state.last_read + pause)
    return priority, max(due, min(vm.status_since - stepped(), now))
