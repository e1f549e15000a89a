import shutil
import sqlite3
from contextlib import closing
from datetime import datetime

from sqlalchemy import select

from broker.config import Settings
from broker.store.database import Database
from broker.store.tables import Instance, Key
from tests.store.samples import FORMATS


def test_an_upgrade_finds_who_approved_each_key_even_a_revoked_one(tmp_path):
    file = shutil.copy(FORMATS / "0002.sqlite", tmp_path)
    with closing(sqlite3.connect(file)) as old, old:
        old.execute("UPDATE keys SET decided_by = 'ann' WHERE state = 'approved'")
        old.execute(
            "UPDATE events SET body = CAST(json_set(CAST(body AS TEXT), '$.data.decided_by', 'bob')"
            " AS BLOB) WHERE type = 'key.approved'"
            " AND ref IN (SELECT ref FROM instances WHERE name = 'banned')"
        )
    with Database(Settings(database=f"sqlite:///{file}")) as opened, opened.read() as db:
        approvers = dict(db.session.execute(select(Instance.name, Key.approved_by).join(Key)).all())
    assert approvers == {"web": "ann", "banned": "bob", "deleted": None, "late": None}


def test_an_upgrade_gives_approved_keys_their_facts(tmp_path):
    file = shutil.copy(FORMATS / "0002.sqlite", tmp_path)
    with Database(Settings(database=f"sqlite:///{file}")) as opened, opened.read() as db:
        found = {
            vm.name: (vm, key) for vm, key in db.session.execute(select(Instance, Key).join(Key))
        }
        vm, key = found["web"]
        facts = dict(key.facts)
        assert datetime.fromisoformat(facts.pop("taken_at")) == key.approved_at
        assert facts == {
            "source": vm.source,
            "service_account": vm.service_account,
            "group": vm.group,
            "labels": vm.labels,
            "taken_by": None,
        }
        assert vm.labels
        assert found["late"][1].facts is None
