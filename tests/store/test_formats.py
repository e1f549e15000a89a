"""Every format that was ever released still opens, with all that it held."""

import shutil
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import select

from broker.config import Settings
from broker.store import copying
from broker.store.database import Database
from broker.store.tables import Attribute, Event, Instance, Key, metadata
from tests.store.samples import AWKWARD, FORMATS, KEY_STATES

SAMPLES = sorted(FORMATS.glob("*.sqlite"))


def test_every_format_has_a_sample():
    config = Config()
    config.set_main_option("script_location", "broker:migrations")
    formats = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    assert {"0001", "0002"} < formats
    assert formats == {sample.stem for sample in SAMPLES}, "run `python -m tests.store.samples`"


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.stem)
def test_a_released_format_opens_whole(sample, tmp_path, postgres):
    file = shutil.copy(sample, tmp_path)
    with closing(sqlite3.connect(file)) as old:
        tables = [
            name for [name] in old.execute("SELECT name FROM sqlite_master WHERE type='table'")
        ]
        tables.remove("alembic_version")
        rows = {name: old.execute(f"SELECT count(*) FROM {name}").fetchone()[0] for name in tables}
        events = old.execute("SELECT revision, body FROM events").fetchall()
    assert [name for name, count in rows.items() if not count] in ([], ["asks"])

    with (
        Database(Settings(database=f"sqlite:///{file}")) as opened,
        Database(Settings(database=postgres.new_database())) as moved,
    ):
        opened.verify()
        with opened.read() as db:
            context = MigrationContext.configure(db.session.connection())
            assert compare_metadata(context, metadata) == []
            states = db.session.execute(select(Instance.name, Key.state).join(Key))
            assert dict(states.all()) == KEY_STATES
            approved = select(Instance, Key.approved_at).join(Key).where(Key.state == "approved")
            vm, approved_at = db.session.execute(approved).first()
            assert vm.created_at + timedelta(seconds=vm.seconds_to_approval) == approved_at
            assert AWKWARD in db.session.scalars(select(Attribute.value)).all()
            assert db.session.execute(select(Event.revision, Event.body)).all() == events
        assert rows.items() <= copying.copy(opened, moved).items()
