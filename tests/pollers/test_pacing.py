"""The budget and the order of reads, on a clock that the tests move."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from broker.config import Compute, Source
from broker.instances.tracking import Tracked
from broker.pollers.budget import Budget, Tier
from broker.pollers.schedule import Target, next_read
from tests.support.broker import SOURCE

NOW = 1_800_000_000.0
BOOTING = Tracked(
    ref="p/z/1",
    zone="z",
    instance_id="1",
    name="web-1",
    status="RUNNING",
    etag="",
    source="p",
    selected=True,
    attributes_off=False,
    has_key=False,
    ready=False,
    started_at=NOW - 30,
    status_since=NOW - 30,
    published_at=0,
    read_at=NOW,
    read_digest="",
    read_fault=None,
)


def busiest_minute(times):
    return max(sum(start <= time <= start + 60 for time in times) for start in times)


def spend(budget, demands, now=NOW):
    """Make each call as soon as the budget allows."""
    made = []
    for tier, pause in demands:
        now = max(now + pause, budget.free_at(tier, now + pause))
        budget.spend(tier, now)
        made.append((tier, now))
    return made


@given(
    limit=st.integers(2, 40),
    demands=st.lists(
        st.tuples(st.sampled_from(Tier), st.sampled_from([0, 0, 0, 0.5, 7])), min_size=60
    ),
)
def test_no_minute_holds_more_than_the_budget_or_a_tiers_half(limit, demands):
    made = spend(Budget(limit, 60), demands)
    assert busiest_minute([time for _, time in made]) <= limit
    for half in (Tier.PROMPT, Tier.SETTLED):
        assert busiest_minute([time for tier, time in made if tier is half] or [0]) <= max(
            1, limit / 2
        )


def test_a_prompt_finds_room_while_booting_vms_take_all_they_can():
    budget = Budget(600, 60)
    made = spend(budget, [(Tier.KEYLESS, 0)] * 2000)
    now = made[-1][1]
    assert busiest_minute([time for _, time in made]) > 500
    assert budget.free_at(Tier.PROMPT, now) <= now


def test_settled_reads_are_even_and_leave_a_burst_for_booting_vms():
    budget = Budget(600, 60)
    now = spend(budget, [(Tier.SETTLED, 0)] * 900)[-1][1]
    assert 170 < now - NOW < 190
    assert {time for _, time in spend(budget, [(Tier.KEYLESS, 0)] * 45, now)} == {now}


def test_quota_errors_pause_a_region_for_longer_each_time():
    budget, now, pauses = Budget(600, 60), NOW, []
    for _ in range(5):
        budget.slow_down(now)
        pauses.append(budget.free_at(Tier.PROMPT, now) - now)
        now += pauses[-1]
    assert pauses == [2, 4, 8, 15, 15]


def test_a_new_holder_counts_the_calls_of_the_last():
    old, new = Budget(100, 60), Budget(100, 60)
    made = spend(old, [(Tier.KEYLESS, 0), (Tier.PROMPT, 0)] * 45)
    now = made[-1][1]
    new.inherit(old.spending(now), old.recent(), now)
    made += spend(new, [(Tier.PROMPT, 0), (Tier.KEYLESS, 0)] * 100, now)
    assert busiest_minute([time for _, time in made]) <= 100
    assert new.spending(now)["total"] == 290


def turn(target, now=NOW, *, waited=False, lacking=False):
    return next_read(target, Source(**SOURCE), Compute(), now, waited=waited, lacking=lacking)


@given(
    st.lists(
        st.tuples(st.booleans(), st.floats(0, 12), st.sampled_from([0.01, 0.05, 3])), min_size=30
    )
)
def test_no_minute_holds_more_than_eight_reads_of_one_vm(steps):
    target, now, reads = Target(BOOTING, NOW), NOW, []
    for prompted, pause, duration in steps:
        target.prompted = prompted
        now += pause if prompted else 0
        now = max(now, turn(target, now, waited=True).due)
        reads.append(now)
        target.note_read(now, now := now + duration, 60)
    assert busiest_minute(reads) <= 8


OLD = {"started_at": NOW - 9999}


@pytest.mark.parametrize(
    ("facts", "demand", "expected"),
    [
        ({}, {}, (Tier.KEYLESS, 10)),
        ({"has_key": True}, {}, (Tier.BOOTING, 10)),
        ({"started_at": NOW - 299}, {}, (Tier.KEYLESS, 10)),
        ({"started_at": NOW - 450}, {}, (Tier.KEYLESS, 30)),
        ({"started_at": NOW - 1700}, {}, (Tier.KEYLESS, 60)),
        ({"started_at": NOW - 1700, "published_at": NOW - 5}, {}, (Tier.KEYLESS, 10)),
        (OLD, {"waited": True}, (Tier.KEYLESS, 10)),
        (OLD, {"lacking": True}, (Tier.LACKING, 10)),
        (OLD, {}, (Tier.SETTLED, 300)),
        ({"ready": True}, {}, (Tier.SETTLED, 300)),
        ({"status": "STAGING"}, {"waited": True}, None),
        ({"status": "TERMINATED"}, {}, None),
        ({"status": "TERMINATED", "read_at": NOW - 60, **OLD}, {}, (Tier.SETTLED, 10)),
        ({"selected": False}, {"waited": True}, None),
    ],
)
def test_each_vm_is_read_at_its_tier_and_pace(facts, demand, expected):
    found = turn(Target(dataclasses.replace(BOOTING, **facts), NOW, tried_at=NOW), **demand)
    assert (found and (found.tier, found.due - NOW)) == expected
