"""SQLite keeps no statistics here, so its plan for an empty table is its plan for a large one."""

import pytest
from sqlalchemy import event

from broker.auth.tokens import OWNER
from broker.config import Settings
from broker.dashboard.queries import attention
from broker.keys import listing
from broker.store.database import Database


@pytest.fixture
def plan(database_url):
    """The steps of the first query that a function makes."""

    def plan(function):
        made = []
        with Database(Settings(database=database_url)) as database, database.read() as db:
            event.listen(db.connection, "before_cursor_execute", lambda *a: made.append(a[2:4]))
            function(db)
            query, parameters = made[0]
            steps = db.connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {query}", parameters)
            return [step.detail for step in steps]

    return plan


def test_the_vms_that_need_attention_are_found_without_reading_the_others(plan):
    assert "suspect_instances" in plan(lambda db: list(attention.find(db, OWNER)))[0]


@pytest.mark.parametrize("state", ["approved", "all"])
def test_the_first_page_of_keys_is_found_without_sorting_them_all(plan, state):
    steps = plan(lambda db: listing.page(db, OWNER, listing.KeyListing(state=[state], limit=9)))
    assert "USE TEMP B-TREE FOR ORDER BY" not in steps
