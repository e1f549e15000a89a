"""The budget and the order of reads, on a clock that the tests move."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from broker.config import Settings, Source
from broker.instances.tracking import Tracked
from broker.pollers.budget import Budget, Priority
from broker.pollers.read_state import ReadState
from broker.pollers.schedule import requested_read, routine_read
from tests.support.broker import PROJECT, SOURCE

NOW = 1_800_000_000.0
SETTINGS = Settings(sources=[SOURCE])
BOOTING = Tracked(
    ref="p/z/1",
    zone="z",
    instance_id="1",
    name="web-1",
    status="RUNNING",
    etag="",
    source=PROJECT,
    selected=True,
    attributes_enabled=True,
    has_key=False,
    guest_status=None,
    started_at=NOW - 30,
    status_since=NOW - 30,
    published_at=0,
    read_at=NOW,
    read_digest="",
    read_fault=None,
)


def busiest_minute(times):
    return max(sum(start <= time <= start + 60 for time in times) for start in times)


def spend(budget, calls, now=NOW):
    """Make each call as soon as the budget allows."""
    made = []
    for priority, pause in calls:
        now = max(now + pause, budget.free_at(priority, now + pause, Priority))
        budget.spend(priority, now)
        made.append((priority, now))
    return made


@given(
    limit=st.integers(2, 40),
    calls=st.lists(
        st.tuples(st.sampled_from(Priority), st.sampled_from([0, 0, 0, 0.5, 7])), min_size=60
    ),
)
def test_no_minute_holds_more_than_the_budget_or_a_prioritys_share(limit, calls):
    made = spend(Budget(limit, 60), calls)
    assert busiest_minute([time for _, time in made]) <= limit
    for half in (Priority.REQUESTED, Priority.SETTLED):
        assert busiest_minute([time for priority, time in made if priority is half] or [0]) <= max(
            1, limit / 2
        )


def test_a_requested_call_goes_at_once_while_booting_vms_take_all_they_can():
    budget = Budget(600, 60)
    made = spend(budget, [(Priority.KEYLESS, 0)] * 2000)
    now = made[-1][1]
    assert busiest_minute([time for _, time in made]) > 500
    assert budget.free_at(Priority.REQUESTED, now) <= now


def test_settled_reads_are_even_and_leave_a_burst_for_booting_vms():
    budget = Budget(600, 60)
    now = spend(budget, [(Priority.SETTLED, 0)] * 900)[-1][1]
    assert 170 < now - NOW < 190
    assert {time for _, time in spend(budget, [(Priority.KEYLESS, 0)] * 45, now)} == {now}


def test_reads_of_minions_that_are_yet_to_sign_in_leave_calls_for_their_sign_ins():
    budget = Budget(600, 60)
    now = spend(budget, [(Priority.EXPECTED, 0), (Priority.SETTLED, 0)] * 900)[-1][1]
    for _ in range(150):  # a read, the port and a confirmation for each, within a minute
        now += 0.4
        assert {time for _, time in spend(budget, [(Priority.SIGNING_IN, 0)] * 3, now)} == {now}


def test_quota_errors_pause_a_region_for_longer_each_time():
    budget, now, pauses = Budget(600, 60), NOW, []
    for _ in range(5):
        budget.slow_down(now)
        pauses.append(budget.free_at(Priority.REQUESTED, now) - now)
        now += pauses[-1]
    assert pauses == [2, 4, 8, 15, 15]


def test_a_new_poller_counts_the_calls_of_the_last():
    old, new = Budget(100, 60), Budget(100, 60)
    made = spend(old, [(Priority.KEYLESS, 0), (Priority.REQUESTED, 0)] * 45)
    now = made[-1][1]
    new.inherit(old.spending(now), old.recent(), now)
    made += spend(new, [(Priority.REQUESTED, 0), (Priority.KEYLESS, 0)] * 100, now)
    assert busiest_minute([time for _, time in made]) <= 100
    assert new.spending(now)["total"] == 290


def plan(vm, state, now=NOW, *, waited=False, lacking=False):
    """The requested read if there is one, and else the routine one."""
    routine = routine_read(vm, state, SETTINGS, now, waited=waited, lacking=lacking)
    return requested_read(vm, state, 60, now) or routine


@given(
    st.lists(
        st.tuples(st.booleans(), st.floats(0, 12), st.sampled_from([0.01, 0.05, 3])), min_size=30
    )
)
def test_no_minute_holds_more_than_eight_reads_of_one_vm(steps):
    state, now, reads = ReadState(), NOW, []
    for requested, pause, duration in steps:
        if requested:
            state.request()
            now += pause
        now = max(now, plan(BOOTING, state, now, waited=True)[1])
        reads.append(now)
        state.start(Source(**SOURCE))
        state.count_call(now, now := now + duration, 60)
        state.end()
    assert busiest_minute(reads) <= 8


OLD = {"started_at": NOW - 9999}


@pytest.mark.parametrize(
    ("facts", "waits", "expected"),
    [
        ({}, {}, (Priority.KEYLESS, 10)),
        ({"has_key": True}, {}, (Priority.BOOTING, 10)),
        ({"salt_master": "salt"}, {}, (Priority.EXPECTED, 10)),
        ({"salt_master": "salt"}, {"lacking": True}, (Priority.KEYLESS, 10)),
        ({"started_at": NOW - 299}, {}, (Priority.KEYLESS, 10)),
        ({"started_at": NOW - 450}, {}, (Priority.KEYLESS, 30)),
        ({"started_at": NOW - 1700}, {}, (Priority.KEYLESS, 60)),
        ({"started_at": NOW - 1700, "published_at": NOW - 5}, {}, (Priority.KEYLESS, 10)),
        (OLD, {"waited": True}, (Priority.KEYLESS, 10)),
        (OLD, {"lacking": True}, (Priority.AWAITED, 10)),
        (OLD, {}, (Priority.SETTLED, 300)),
        ({"guest_status": "ready"}, {}, (Priority.SETTLED, 300)),
        ({"status": "STAGING"}, {"waited": True}, None),
        ({"status": "TERMINATED"}, {}, None),
        ({"status": "TERMINATED", "read_at": NOW - 60, **OLD}, {}, (Priority.SETTLED, 10)),
        ({"selected": False}, {"waited": True}, None),
    ],
)
def test_each_vm_is_read_at_its_priority_and_pace(facts, waits, expected):
    found = plan(dataclasses.replace(BOOTING, **facts), ReadState(last_read=NOW), **waits)
    assert (found and (found[0], found[1] - NOW)) == expected
