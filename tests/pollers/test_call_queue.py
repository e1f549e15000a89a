"""The call queue, on an event loop whose time jumps ahead whenever it would sleep."""

import asyncio
import selectors

import pytest

from broker.pollers.budget import Budget, Priority
from broker.pollers.call_queue import CallQueue
from tests.pollers.test_handover import busiest_minute


class VirtualTime(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return super().select(0)


class Region:
    """A queue with the default budget, and the time at which each of its calls started."""

    def __init__(self):
        self._time, self.has_lease, self.started = VirtualTime(), True, {}
        self.loop = asyncio.SelectorEventLoop(self._time)
        self.loop.time = lambda: self._time.now
        self.queue = CallQueue(Budget(600, 60), self.loop.time, lambda: self.has_lease)
        self.running = self.loop.create_task(self.queue.run())

    def add(self, key, priority, due=None, zone="a", takes=0.05, how=CallQueue.schedule):
        async def call(_):
            assert key not in self.started
            self.started[key] = self.loop.time()
            await asyncio.sleep(takes)

        how(self.queue, key, zone, priority, self.loop.time() if due is None else due, call)

    def flood(self, priority, count, **call):
        for n in range(count):
            self.add((priority, n), priority, **call)

    def count(self, priority):
        return sum(key[0] is priority for key in self.started)

    def wait(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))


@pytest.fixture
def region():
    region = Region()
    yield region
    region.running.cancel()
    with pytest.raises(asyncio.CancelledError):
        region.loop.run_until_complete(region.running)
    region.loop.close()


def test_calls_start_when_due_by_priority_and_then_by_age(region):
    region.add("settled", Priority.SETTLED, -100)
    region.add("newer", Priority.KEYLESS, -1)
    region.add("older", Priority.KEYLESS, -2)
    region.add("later", Priority.REQUESTED, 500)
    region.add("requested", Priority.REQUESTED)
    region.wait(1000)
    assert list(region.started) == ["requested", "older", "newer", "settled", "later"]
    assert (region.started["settled"], region.started["later"]) == (0, pytest.approx(500))


def test_a_call_can_be_put_off_brought_forward_or_cancelled(region):
    for key in ("put off", "kept", "brought forward", "cancelled"):
        region.add(key, Priority.BOOTING, 10)
    region.add("put off", Priority.BOOTING, 20)
    region.add("kept", Priority.REQUESTED, 20, how=CallQueue.advance)
    region.add("brought forward", Priority.SETTLED, 5, how=CallQueue.advance)
    region.queue.cancel("cancelled")
    region.wait(60)
    assert region.started == pytest.approx({"brought forward": 5, "kept": 10, "put off": 20})


def test_a_hung_zone_holds_up_neither_other_zones_nor_its_own_requested_calls(region):
    region.flood(Priority.KEYLESS, 100, takes=3600)
    region.wait(30)
    region.add("elsewhere", Priority.SETTLED, zone="b")
    region.add("requested", Priority.REQUESTED)
    region.wait(1)
    assert (region.count(Priority.KEYLESS), len(region.started)) == (32, 34)


def test_no_call_starts_while_the_lease_is_in_doubt(region):
    region.has_lease = False
    region.add("call", Priority.REQUESTED)
    region.wait(30)
    assert region.started == {}
    region.has_lease = True
    region.wait(1)
    assert list(region.started) == ["call"]


def test_a_flood_of_requests_leaves_routine_reads_their_part(region):
    region.flood(Priority.REQUESTED, 2000)
    region.flood(Priority.KEYLESS, 2000)
    region.wait(59)
    assert len(region.started) <= 600
    assert region.count(Priority.REQUESTED) == 300
    assert region.count(Priority.KEYLESS) > 150


@pytest.mark.parametrize(
    "urgent", [Priority.DELETION, Priority.CONFIRMATION, Priority.SIGNING_IN], ids=lambda p: p.name
)
def test_an_urgent_call_waits_for_no_flood_of_any_other_kind(region, urgent):
    for priority in set(Priority) - {urgent}:
        if urgent is not Priority.SIGNING_IN or priority > urgent:
            region.flood(priority, 3000)
    due = {("urgent", n): 1 + 7 * n for n in range(30)}
    for key, at in due.items():
        region.add(key, urgent, at)
    region.wait(240)
    assert max(region.started[key] - at for key, at in due.items()) < 1
    assert busiest_minute(sorted(region.started.values())) <= 600


def test_a_mass_deletion_uses_the_whole_budget_unless_new_vms_need_it(region):
    region.flood(Priority.DELETION, 3000)
    region.flood(Priority.SETTLED, 3000)
    region.wait(60)
    assert region.count(Priority.DELETION) > 500
    region.flood(Priority.KEYLESS, 3000)
    region.wait(120)
    assert region.count(Priority.KEYLESS) > 600


def test_unknown_names_get_a_small_share_even_of_an_idle_budget(region):
    region.flood(Priority.UNKNOWN, 1000)
    region.wait(59)
    assert len(region.started) == 90
