"""Which of the broker's decisions count on a master, whatever became of the broker's memory."""

import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.salt.engine.ledger import Ledger
from broker.salt.engine.rules import Decision, decisions_in, in_force, objection
from tests.salt.records import pem
from tests.salt.records import record as r


def replay(records, past=()):
    """Also checks that the few rows which the ledger fetches give the same answers as all do."""
    past = list(past)
    with closing(sqlite3.connect(":memory:")) as db:
        ledger = Ledger(db)
        for old in past:
            ledger.add(old)
        for new, proven in ((d, e.get("proven")) for e in records for d in decisions_in(e)):
            why = new.outcome == "approved" and objection(new, past, proven)
            assert why == (new.outcome == "approved" and objection(new, ledger.about(new), proven))
            if not why:
                past.append(new)
                ledger.add(new)
            assert ledger.approval(new.minion_id) == in_force(new.minion_id, past)
    return past


def accepted(past, minion_id="web"):
    approval = in_force(minion_id, past)
    return approval and approval.key.split("\n")[1]


A = r("approved", "A", 1)
ROTATED = [A, r("replaced", "A", 2), r("approved", "B", 2, by="ops")]
BANNED = [A, r("banned", "A", 2)]
GONE = [A, r("gone", "A", 2)]
COPY = {"vm": "9", "name": "copycat"}
LIFTED = {"unbanned_at": "2027-01-01T00:00:03Z"}
LET_IN = {"approved_by": "ops", "approved_at": "2027-01-01T00:00:03Z"}


def rotation(old, new, at, **fields):
    return [r("rotated", old, at, **fields), r("approved", new, at, proven=True)]


STORIES = {
    "root rotates the key, twice": ([A, *rotation("A", "B", 2), *rotation("B", "C", 3)], "C"),
    "root rotates an operator's key": ([*ROTATED, *rotation("B", "C", 3)], "C"),
    "a rotation tells of an operator's approval that was missed": (
        [*BANNED, r("turned down", "X", 2.5), *rotation("B", "C", 4, **LET_IN)],
        "C",
    ),
    "a lifted ban holds up no rotation": (
        [A, r("banned while held", "X", 2), r("held", "X", 3, **LIFTED), *rotation("A", "B", 4)],
        "B",
    ),
    "restored: a rotation is made again": (
        [A, *rotation("A", "B", 2), A, *rotation("A", "B", 5)],
        "B",
    ),
    "restored: no rotation after a revocation": ([*BANNED, *rotation("A", "B", 5)], None),
    "restored: nor after an older approval": (
        [r("approved", "A", 3, by="ops"), r("rejected", "A", 4), *rotation("A", "B", 5, **LET_IN)],
        None,
    ),
    "restored: nor after a rejection": (
        [A, r("turned down", "X", 2), *rotation("A", "B", 5)],
        None,
    ),
    "restored: nor after a ban": (
        [A, r("banned while held", "X", 2), *rotation("A", "B", 5)],
        None,
    ),
    "emptied: a proven key replaces": ([A, r("approved", "B", 5, proven=True)], "B"),
    "emptied: but not back again": (
        [A, r("approved", "B", 5, proven=True), r("approved", "A", 6, proven=True)],
        "B",
    ),
    "emptied: nor a rotated key on a successor": (
        [A, *rotation("A", "B", 2), r("gone", "B", 3), r("approved", "A", 5, "2", proven=True)],
        None,
    ),
    "an approval counts": ([A], "A"),
    "a deleted VM loses its key": (GONE, None),
    "a successor takes over": ([*GONE, r("approved", "B", 3, vm="2")], "B"),
    "a successor may keep the disk": ([*GONE, r("approved", "A", 3, vm="2")], "A"),
    "a VM that exists after all is back": ([*GONE, r("approved", "A", 3)], "A"),
    "an operator replaces a key": (ROTATED, "B"),
    "an operator undoes a ban": ([*BANNED, r("approved", "A", 3, by="ops")], "A"),
    "a banned VM's successor starts afresh": ([*BANNED, r("approved", "B", 3, vm="2")], "B"),
    "a moved key is announced again": ([A, r("approved", "A", 1, source="new")], "A"),
    "turning down a changed key keeps the first": ([r("turned down", "B", 0), A], "A"),
    "turning down a copy keeps the original": ([r("turned down", "A", 0, **COPY), A], "A"),
    "revoking a shared key spares the other VM": (
        [A, r("approved", "A", 2, by="ops", minion_id="db", **COPY), r("rejected", "A", 3, **COPY)],
        "A",
    ),
    "a ban on a held key can be lifted": (
        [r("banned while held", "A", 0), r("unbanned while held", "A", 0.5), A],
        "A",
    ),
    "an approval tells of an unban that was missed": (
        [r("banned while held", "A", 2, **COPY), r("approved", "A", 5, **LIFTED)],
        "A",
    ),
    "an unban that was missed undoes no revocation": (
        [*BANNED, r("approved", "A", 5, vm="2", **LIFTED)],
        None,
    ),
    "restored: an old unban lifts no later ban": (
        [r("banned while held", "A", 4, **COPY), r("approved", "A", 5, **LIFTED)],
        None,
    ),
    "emptied: an unban is remembered": (
        [
            r("banned while held", "A", 1, **COPY),
            r("turned down", "A", 2, **COPY, **LIFTED),
            r("approved", "A", 5),
        ],
        "A",
    ),
    "lifting a ban undoes no revocation": (
        [*BANNED, r("unbanned while held", "A", 3, **COPY), r("approved", "A", 5, vm="2")],
        None,
    ),
    "restored: an old approval stays revoked": ([*BANNED, A], None),
    "restored: an old operator's approval too": ([*BANNED, r("approved", "A", 1, by="ops")], None),
    "restored: a deleted VM stays out": ([*GONE, A], None),
    "restored: a replaced key stays out": ([*ROTATED, A], "B"),
    "restored: an old revocation is ignored": (
        [*BANNED, r("approved", "A", 3, by="ops"), r("banned", "A", 2)],
        "A",
    ),
    "restored: losing the predecessor again spares the successor": (
        [*GONE, r("approved", "A", 3, vm="2"), A, r("gone", "A", 4)],
        "A",
    ),
    "restored: a deleted VM loses a key that the broker forgot": (
        [*ROTATED, r("gone", "A", 3)],
        None,
    ),
    "emptied: the same key is approved afresh": ([A, r("approved", "A", 5)], "A"),
    "emptied: a swapped key is not": ([A, r("approved", "B", 5)], "A"),
    "emptied: a banned key is not": ([*BANNED, r("approved", "A", 5)], None),
    "emptied: nor a banned VM's next key": ([*BANNED, r("approved", "B", 5)], None),
    "emptied: nor a banned key on a successor": ([*BANNED, r("approved", "A", 5, vm="2")], None),
    "emptied: nor under another id": (
        [r("banned", "A", 2, minion_id="db", **COPY), r("approved", "A", 5)],
        None,
    ),
    "emptied: nor with other line breaks": (
        [*BANNED, r("approved", "A", 5, vm="2", public_key=pem("A").replace("A\nA", "AA"))],
        None,
    ),
    "emptied: nor after the banned VM is found gone": (
        [*BANNED, r("gone", "A", 4), r("approved", "A", 5, vm="2")],
        None,
    ),
    "emptied: nor a replaced key on a successor": (
        [*ROTATED, r("gone", "B", 3), r("approved", "A", 5, vm="2")],
        None,
    ),
    "emptied: nor a key banned while it was held": (
        [r("banned while held", "A", 0, **COPY), A],
        None,
    ),
    "emptied: nor one turned down on this VM": ([r("turned down", "A", 0), A], None),
    "emptied: a re-created VM still takes over": ([A, r("approved", "B", 5, vm="2")], "B"),
    "emptied: another VM can't take the id": ([A, r("approved", "B", 5, **COPY)], "A"),
    "emptied: nor evict by copying the key": (
        [A, r("approved", "A", 5, **COPY), r("gone", "A", 6, **COPY)],
        "A",
    ),
    "emptied: an operator still can": ([A, r("approved", "B", 5, by="ops", **COPY)], "B"),
}


@pytest.mark.parametrize(("records", "key"), STORIES.values(), ids=STORIES)
def test_the_key_in_force(records, key):
    assert accepted(replay(records)) == key


@pytest.mark.parametrize("text", ["2027-01-01T00:00:01Z", "2027-01-01T01:00:01.000000+01:00"])
def test_times_are_compared_as_times(text):
    assert Decision.of({**A, "decided_at": text}) == Decision.of(A)


@st.composite
def histories(draw):
    """What a broker with its memory intact decides about one id, with the key after each step."""
    steps, vm, key, fresh, live = [], 0, 0, 0, False
    barred, approval = set(), {}
    acts = ["recreate", "keep disk", "rotate", "prove", "rejected", "banned", "approve"]
    for at, act in enumerate(["recreate", *draw(st.lists(st.sampled_from(acts), max_size=12))]):
        records = []

        def decide(what, by=None, later=0.0):
            new = r(what, f"K{key}", at + later, str(vm), by, proven=act == "prove")  # noqa: B023
            if what == "approved":
                approval.update(approved_at=new["decided_at"], approved_by=by)
            records.append(new | approval)  # noqa: B023

        if act in ("recreate", "keep disk"):
            if live:
                decide("gone")
            vm += 1
            if act == "recreate":
                key = fresh = fresh + 1
            if live := key not in barred:
                decide("approved", later=0.5)
        elif act == "rotate":
            if live:
                decide("replaced")
                barred.add(key)
            key = fresh = fresh + 1
            decide("approved", by="ops")
            live = True
        elif act == "prove" and live:
            decide("rotated")
            barred.add(key)
            key = fresh = fresh + 1
            decide("approved")
        elif act == "approve" and not live:
            decide("approved", by="ops")
            barred.discard(key)
            live = True
        elif act in ("rejected", "banned") and live:
            decide(act)
            barred.add(key)
            live = False
        steps.append((records, f"K{key}" if live else None))
    return steps, barred


seeded = settings(max_examples=150, derandomize=True, deadline=None)


def flat(steps):
    return [record for records, _ in steps for record in records]


@seeded
@given(histories())
def test_a_master_follows_a_healthy_broker_exactly(history):
    past = []
    for records, key in history[0]:
        past = replay(records, past)
        assert accepted(past) == key


@seeded
@given(histories(), st.data())
def test_a_master_that_was_away_catches_up_from_a_listing(history, data):
    steps, _ = history
    away_from = data.draw(st.integers(0, len(steps)))
    listing = {(record["instance_id"], record["fingerprint"]): record for record in flat(steps)}
    in_order = sorted(listing.values(), key=lambda record: Decision.of(record).at)
    key = accepted(replay(in_order, replay(flat(steps[:away_from]))))
    # If it missed the operator's change of mind about a key, it errs on the safe side.
    once_revoked = {
        d["fingerprint"] for d in flat(steps) if d["decided_by"] and d["revoked_because"]
    }
    assert key == steps[-1][1] or (key is None and steps[-1][1] in once_revoked)


@seeded
@given(histories(), st.data())
def test_old_records_in_any_order_change_nothing(history, data):
    steps, _ = history
    again = data.draw(st.lists(st.sampled_from(flat(steps)), max_size=10))
    assert accepted(replay(flat(steps) + again)) == steps[-1][1]


@seeded
@given(histories(), st.data())
def test_no_automatic_approval_brings_back_a_key_that_was_revoked_or_replaced(history, data):
    steps, barred = history
    past = replay(flat(steps))
    choices = st.tuples(st.integers(1, 14), st.integers(1, 14), st.booleans())
    for at, (vm, key, gone) in enumerate(data.draw(st.lists(choices, max_size=8)), start=100):
        what = "gone" if gone else "approved"
        past = replay([r(what, f"K{key}", at, vm=str(vm), proven=True)], past)
        assert accepted(past) not in {f"K{key}" for key in barred}
