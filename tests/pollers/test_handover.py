"""The limits on a region's calls and a VM's reads hold when another poller takes over."""

import json
from bisect import bisect_left

import pytest

from broker.pollers.budget import Budget, Priority
from broker.pollers.recent_reads import RecentReads
from broker.runtime.jobs import RENEW_SECONDS
from broker.store.leases import ABANDONED_AT

MINUTE, START, TICK = 60, 1_800_000_000, 0.25


def busiest_minute(times):
    return max(bisect_left(times, at + MINUTE) - index for index, at in enumerate(times))


def poll(handover, began, ended, reads, requested_from):
    """One poller's reads of a VM that is requested without pause. Returns its reports, by time."""
    recent, reports = RecentReads(handover, MINUTE), {}
    state = recent.restore("vm", 0, began)
    for tick in range(int((ended - began) / TICK) + 1):
        now = began + tick * TICK
        if state.free_at(MINUTE, early=now >= requested_from) <= now:
            state.count_call(now, now, MINUTE)
            recent.note("vm", state)
            reads.append(now)
        reports[now] = json.loads(json.dumps(recent.handover(now)))
    return reports


@pytest.mark.parametrize("killed", [False, True])
def test_no_minute_has_more_than_eight_reads(killed):
    most = 0
    for requested_from in (START, START + 70):
        for end in range(START + 60, START + 85):
            reads = []
            reports = poll({}, START, end, reads, requested_from)
            last = end - RENEW_SECONDS
            handover = {**reports[last], ABANDONED_AT: last} if killed else reports[end]
            handover = poll(handover, end + 1, end + 3, reads, requested_from)[end + 3]
            poll(handover, end + 4, end + 130, reads, requested_from)
            most = max(most, busiest_minute(reads))
    assert most == 8


def spend(budget, began, ended, calls):
    """As much as the budget allows, in the order that bursts most."""
    for tick in range(int((ended - began) / TICK)):
        now = began + tick * TICK
        for priority in (Priority.KEYLESS, Priority.REQUESTED, Priority.DELETION):
            while budget.free_at(priority, now, Priority) <= now:
                budget.spend(priority, now)
                calls.append(now)


@pytest.mark.parametrize("busy_for", [0, 1, 10, 30, 60, 62, 90])
def test_calls_that_a_crashed_poller_never_reported_still_count(busy_for):
    calls, old, new = [], Budget(600, MINUTE), Budget(600, MINUTE)
    reported_at, died_at = START + busy_for, START + busy_for + RENEW_SECONDS
    spend(old, START, reported_at, calls)
    report = old.spending(reported_at), old.recent()
    spend(old, reported_at, died_at, calls)
    new.inherit(*report, died_at + 1)
    new.assume_unreported(died_at)
    spend(new, died_at + 1, died_at + 130, calls)
    assert 540 <= busiest_minute(calls) <= 600
