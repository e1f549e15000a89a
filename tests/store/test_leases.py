"""Who holds which job, on a clock that the test turns."""

from datetime import UTC, datetime, timedelta

import pytest

from broker.config import Settings
from broker.store import leases
from broker.store.database import Database

A, B, C = map(leases.polling, "abc")
CHORES = ["webhooks", "housekeeping"]


class Table:
    def __init__(self, url):
        self.now = datetime(2027, 1, 1, tzinfo=UTC)
        self.database = Database(Settings(database=url), lambda: self.now)

    def do(self, change, *arguments):
        with self.database.write() as tx:
            return change(tx, *arguments)

    def renew(self, replica, jobs, handovers=None):
        claims = self.do(leases.renew, replica, jobs, handovers or {})
        return {claim.name: claim for claim in claims}

    def settle(self, **offers):
        for _ in range(4):
            self.now += timedelta(seconds=2)
            held = {replica: set(self.renew(replica, jobs)) for replica, jobs in offers.items()}
        return held


@pytest.fixture
def table(database_url):
    table = Table(database_url)
    with table.database:
        yield table


def test_projects_spread_evenly_whatever_the_chores(table):
    jobs = [A, B, C, *CHORES]
    held = table.settle(one=jobs, two=jobs, three=jobs)
    assert sorted(job for each in held.values() for job in each) == sorted(jobs)
    assert [len(each & {A, B, C}) for each in held.values()] == [1, 1, 1]


def test_a_project_goes_to_the_only_replica_that_knows_it(table):
    assert table.settle(new=[A, B, C], old=[A]) == {"new": {A, B, C}, "old": set()}
    assert table.settle(new=[A, B, C], old=[A, B]) == {"new": {A, C}, "old": {B}}
    assert table.do(leases.offered) == {A, B, C}


def test_a_lapsed_replica_is_fenced_and_its_spending_handed_over(table):
    stale = table.renew("one", [A])[A]
    table.renew("one", [A], {A: {"spent": 5}})
    assert table.renew("two", [A]) == {}
    handover = {"spent": 5, leases.ABANDONED_AT: table.now.timestamp()}
    table.now += leases.TERM
    assert table.renew("two", [A])[A].handover == handover
    with pytest.raises(leases.LeaseLost):
        table.do(leases.check, stale)
    assert table.renew("one", [A], {A: {"spent": 0}}) == {}
    assert table.renew("two", [A])[A].handover == handover


def test_after_an_outage_the_first_one_back_leaves_the_others_their_jobs(table):
    before = table.settle(one=[A, B], two=[A, B])
    table.now += timedelta(minutes=5)
    table.do(leases.excuse_outage)
    assert set(table.renew("one", [A, B])) == before["one"]
    table.now += leases.TERM / 2
    assert set(table.renew("one", [A, B])) == {A, B}
