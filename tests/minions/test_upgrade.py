"""A database from before joins were reported."""

import shutil
import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import select

from broker.auth.tokens import OWNER
from broker.config import Settings
from broker.instances import stages
from broker.minions import masters
from broker.store.database import Database
from broker.store.tables import Instance
from tests.store.samples import FORMATS
from tests.support.broker import SOURCE


@pytest.mark.parametrize(
    ("installed", "sources", "ready"),
    [(True, '["acme-prod"]', ["web"]), (False, '["acme-prod"]', []), (False, "[]", ["web"])],
    ids=["installed", "not yet installed", "no master"],
)
def test_a_working_minion_stays_ready(tmp_path, installed, sources, ready):
    file = shutil.copy(FORMATS / "0002.sqlite", tmp_path)
    with closing(sqlite3.connect(file)) as old, old:
        old.execute("UPDATE instances SET guest_status = ?", [b"Ready\n"])
        old.execute("UPDATE keys SET installed = ? WHERE state = 'approved'", [installed])
        old.execute("UPDATE masters SET sources = ?, conflicts = ?", [sources, '{"db": "Taken ☃"}'])

    settings = Settings(database=f"sqlite:///{file}", sources=[SOURCE])
    with Database(settings) as database, database.write() as tx:
        vms = tx.session.scalars(select(Instance)).all()
        assert [vm.name for vm in vms if vm.ready] == ready
        for vm in vms:
            stages.restage(tx, vm)
        assert [vm.name for vm in vms if vm.ready] == ready
        assert [vm.name for vm in vms if vm.stage == "ready"] == ["web"] * installed
        [master] = masters.describe(tx, OWNER)
        assert master["conflicts"] == [{"minion_id": "db", "detail": "Taken ☃"}]
        assert master["outdated"]
