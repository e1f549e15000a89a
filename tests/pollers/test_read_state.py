"""The state machine for reading a VM, seen through when the next read is due."""

from broker.config import Source
from broker.model import Flag
from broker.pollers.budget import Priority
from broker.pollers.read_state import Change, ReadState
from tests.pollers.test_pacing import BOOTING, NOW, plan
from tests.support.broker import KEY, SOURCE, STATUS

RULES = Source(**SOURCE)


def read(state, at, values):
    """One call that is answered at once. Returns the path that it was for, and the reading."""
    path = state.start(RULES)
    state.count_call(at, at, 60)
    reading = state.answered(RULES, path, values)
    state.end()
    return path, reading


def test_a_request_that_arrives_during_a_read_gets_a_read_of_its_own():
    state = ReadState()
    state.request()
    state.start(RULES)
    state.request()
    assert plan(BOOTING, state) is None
    state.count_call(NOW, NOW, 60)
    state.end()
    assert plan(BOOTING, state) == (Priority.REQUESTED, NOW)
    read(state, NOW, {})
    assert plan(BOOTING, state) == (Priority.KEYLESS, NOW + 10)


def test_an_unconfirmed_change_pauses_routine_reads_and_outlasts_an_older_confirmation():
    state = ReadState()
    older = Change(read(state, NOW, {"app/n": "1"})[1], "web-1", NOW, NOW)
    state.found_change(older)
    assert plan(BOOTING, state) is None
    state.request()
    assert plan(BOOTING, state) == (Priority.REQUESTED, NOW)
    newer = Change(read(state, NOW + 1, {"app/n": "2"})[1], "web-1", NOW + 1, NOW + 1)
    state.found_change(newer)
    state.settle(older)
    assert (state.unconfirmed, plan(BOOTING, state)) == (newer, None)
    state.settle(newer)
    assert plan(BOOTING, state) == (Priority.KEYLESS, NOW + 11)


def test_an_oversized_vm_is_read_one_essential_attribute_at_a_time():
    state = ReadState()
    assert read(state, NOW, None) == (None, None)
    assert plan(BOOTING, state) == (Priority.KEYLESS, NOW)
    assert read(state, NOW, {KEY: "a key"}) == (KEY, None)
    path, reading = read(state, NOW, None)
    assert (path, reading.values, reading.flags) == (STATUS, {KEY: "a key"}, {Flag.OVERSIZED})
    path, reading = read(state, NOW + 10, {"app/n": "1"})
    assert (path, reading.values, reading.flags) == (None, {"app/n": "1"}, set())


def test_only_the_first_failure_is_retried_at_once_and_a_good_read_ends_the_backoff():
    state, now, pauses = ReadState(), NOW, []
    for _ in range(5):
        state.start(RULES)
        state.count_call(now, now, 60)
        state.failed(retry=Priority.REQUESTED)
        state.end()
        pauses.append(plan(BOOTING, state, now)[1] - now)
        now += pauses[-1]
    assert pauses == [0, 10, 20, 20, 20]
    read(state, now, {})
    assert plan(BOOTING, state, now)[1] == now + 10


def test_a_minion_that_keeps_signing_in_with_no_key_published_loses_its_head_start():
    state, priorities = ReadState(), []
    for minute in range(5):
        state.request(signing_in=True)
        state.request()
        priorities.append(plan(BOOTING, state)[0])
        read(state, NOW + 60 * minute, {})
    assert priorities == [Priority.SIGNING_IN] * 3 + [Priority.REQUESTED] * 2
