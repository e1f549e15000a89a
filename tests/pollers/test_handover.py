"""The limits on a region's calls and a VM's reads hold even as their project changes hands."""

import json
import math
from bisect import bisect_left
from types import SimpleNamespace

import pytest

from broker.pollers.budget import Budget, Tier
from broker.pollers.recent_reads import RecentReads
from broker.pollers.schedule import Target
from broker.runtime.jobs import RENEW_SECONDS
from broker.store.leases import ABANDONED_AT

MINUTE, START, TICK = 60, 1_800_000_000, 0.25


def busiest_minute(times):
    return max(bisect_left(times, at + MINUTE) - index for index, at in enumerate(times))


def hold(handover, began, ended, reads, prompted_from):
    """One holder's reads of a VM that is prompted without pause. Returns its reports, by time."""
    target = Target(SimpleNamespace(ref="vm", read_at=0), -math.inf)
    recent, reports = RecentReads(handover, MINUTE), {}
    recent.inherit(target, began)
    for tick in range(int((ended - began) / TICK) + 1):
        now = began + tick * TICK
        if target.free_at(MINUTE, early=now >= prompted_from) <= now:
            target.note_read(now, now, MINUTE)
            recent.note(target)
            reads.append(now)
        reports[now] = json.loads(json.dumps(recent.handover(now)))
    return reports


@pytest.mark.parametrize("killed", [False, True])
def test_no_minute_has_more_than_eight_reads(killed):
    most = 0
    for prompted_from in (START, START + 70):
        for end in range(START + 60, START + 85):
            reads = []
            reports = hold({}, START, end, reads, prompted_from)
            last = end - RENEW_SECONDS
            handover = {**reports[last], ABANDONED_AT: last} if killed else reports[end]
            handover = hold(handover, end + 1, end + 3, reads, prompted_from)[end + 3]
            hold(handover, end + 4, end + 130, reads, prompted_from)
            most = max(most, busiest_minute(reads))
    assert most == 8


def spend(budget, began, ended, calls):
    """As much as the budget allows, in the order that bursts most."""
    for tick in range(int((ended - began) / TICK)):
        now = began + tick * TICK
        for tier in (Tier.KEYLESS, Tier.PROMPT):
            while budget.free_at(tier, now) <= now:
                budget.spend(tier, now)
                calls.append(now)


@pytest.mark.parametrize("busy_for", [0, 1, 10, 30, 60, 62, 90])
def test_calls_that_a_dead_holder_never_reported_still_count(busy_for):
    calls, old, new = [], Budget(600, MINUTE), Budget(600, MINUTE)
    reported_at, died_at = START + busy_for, START + busy_for + RENEW_SECONDS
    spend(old, START, reported_at, calls)
    report = old.spending(reported_at), old.recent()
    spend(old, reported_at, died_at, calls)
    new.inherit(*report, died_at + 1)
    new.assume_unreported(died_at)
    spend(new, died_at + 1, died_at + 130, calls)
    assert 540 <= busiest_minute(calls) <= 600
