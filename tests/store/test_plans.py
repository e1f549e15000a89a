"""SQLite keeps no statistics here, so its plan for an empty table is its plan for a large one."""

from sqlalchemy import func, select, text

from broker.config import Settings
from broker.store.database import Database
from broker.store.tables import Instance
from broker.store.tables.instances import SUSPECT


def test_the_vms_that_need_attention_are_found_without_reading_the_others(database_url):
    query = select(func.count(Instance.guest_status)).where(text(SUSPECT))
    with Database(Settings(database=database_url)) as database, database.read() as db:
        [step] = db.connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {query}")
    assert "suspect_instances" in step.detail
