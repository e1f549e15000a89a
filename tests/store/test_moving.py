"""Backups, restores, and the move from SQLite to PostgreSQL."""

import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from sqlalchemy import func, select

from broker.auth import tokens
from broker.config import Settings
from broker.errors import CannotStart
from broker.store import tables
from broker.store.backup import backup
from broker.store.copying import copy
from broker.store.database import Database
from broker.store.tables import Event, Instance, Token
from soak.churn import Churn, repeating
from tests.store.samples import WEBHOOKS, populate
from tests.support import salt
from tests.support.broker import COMMAND, KEY, eventually, on_both_databases
from tests.support.receiver import emit

LISTS = ("/v1/keys?state=all", "/v1/events", "/v1/tokens", "/v1/webhooks")


def opened(url):
    return Database(Settings(database=url))


def add_token(database, name="ci"):
    with database.write() as tx:
        tokens.create(tx, tokens.OWNER, tokens.NewToken(name=name, scope="read"))


def count(database, table):
    with database.read() as db:
        return db.session.scalar(select(func.count()).select_from(table))


@pytest.fixture
def source(tmp_path):
    with opened(f"sqlite:///{tmp_path}/source.db") as database:
        add_token(database)
        yield database


@pytest.mark.slow
@on_both_databases
def test_a_backup_taken_under_churn_is_one_moment(broker, cloud, tmp_path):
    files = [tmp_path / f"backup {number}?.db" for number in range(3)]
    with repeating(Churn(cloud).step, 0.01), broker.open_database() as database:
        eventually(broker.keys)
        for file in files:
            backup(database, file)
    assert sorted(tmp_path.glob("*backup*")) == files
    for file in files:
        assert file.stat().st_mode & 0o777 == 0o600
        with opened(f"sqlite:///{file.rename(tmp_path / 'saved')}") as saved, saved.read() as db:
            events = db.session.execute(select(Event).order_by(Event.revision)).scalars().all()
            assert [event.revision for event in events] == list(range(1, db.revision + 1))
            discovered = {event.ref for event in events if event.type == "instance.discovered"}
            assert discovered
            assert discovered == set(db.session.scalars(select(Instance.ref)))


def test_a_backup_replaces_nothing(source, tmp_path):
    (tmp_path / "taken").write_text("precious")
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere")
    for name in ("taken", "link"):
        with pytest.raises(CannotStart, match="exists already"):
            backup(source, tmp_path / name)
    assert (tmp_path / "taken").read_text() == "precious"
    assert not (tmp_path / "elsewhere").exists()
    with pytest.raises(CannotStart, match="No such file or directory"):
        backup(source, tmp_path / "missing/backup.db")


def test_a_backup_that_runs_out_of_room_leaves_no_file(postgres, tmp_path):
    url = postgres.new_database()
    with opened(url) as database, database.write() as tx:
        tx.emit("attribute.set", {"project": "p", "source": "s", "value": "x" * 2_000_000})
    command = [COMMAND, "db", "backup", "backup.db"]
    options = {"env": {"BROKER_DATABASE": url}, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **options) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
        [message] = process.stderr.readlines()
    assert process.returncode == 1
    assert message.startswith("broker: Can't write the backup backup.db: disk")
    assert list(tmp_path.iterdir()) == []


def test_everything_survives_a_move_a_backup_and_a_restore(start_broker, cloud, postgres, tmp_path):
    broker = start_broker(webhooks=WEBHOOKS)
    populate(cloud, broker)
    before = [broker.http.get(path).json() for path in LISTS]
    broker.stop()
    moved, restored = postgres.new_database(), postgres.new_database()
    with broker.open_database() as old, opened(moved) as new, opened(restored) as newer:
        rows = copy(old, new)
        backup(new, tmp_path / "backup.db")
        with opened(f"sqlite:///{tmp_path}/backup.db") as saved:
            assert copy(saved, newer) == rows
    assert rows.keys() == tables.metadata.tables.keys()
    assert [table for table, copied in rows.items() if not copied] in ([], ["asks"])
    broker.restart(database=moved)
    assert [broker.http.get(path).json() for path in LISTS] == before

    broker.restart(database=restored)
    emit(broker)
    keys, events, *_ = before
    assert broker.keys() == keys["keys"]
    assert broker.events()[:-2] == events["events"]
    assert broker.get("/v1/tokens") in before


def test_a_running_engine_carries_on_after_the_move(broker, boot, postgres):
    def join(name):
        key = salt.key_pair()[1].strip()
        minion_id = broker.await_key(boot(name, attributes={KEY: key}), "approved")["minion_id"]
        salt.eventually(lambda: master.key(minion_id) == key)
        return minion_id

    engine = {"url": broker.url, "token": broker.create_token("master", "salt")}
    with salt.Master("3008", engine) as master:
        master.start()
        first = join("web-1")
        broker.stop()
        url = postgres.new_database()
        with broker.open_database() as old, opened(url) as new:
            copy(old, new)
        broker.restart(database=url)
        join("web-2")
        assert master.key(first)
        assert master.rotations() == 0
        assert [key["name"] for key in broker.keys()] == ["web-1", "web-2"]


def test_a_served_file_is_not_copied(broker, postgres):
    with broker.open_database() as served, opened(postgres.new_database()) as target:
        with pytest.raises(CannotStart, match=r"Another broker is serving .* Stop it first"):
            copy(served, target)
        assert count(target, Token) == 0


@on_both_databases
def test_only_one_of_two_copies_into_a_database_succeeds(source, database_url, tmp_path):
    with (
        opened(f"sqlite:///{tmp_path}/other.db") as other,
        opened(database_url) as target,
        ThreadPoolExecutor() as threads,
    ):
        add_token(other, "other")
        copies = [threads.submit(copy, each, target) for each in (source, other)]
        [refusal] = filter(None, (each.exception() for each in copies))
        assert "is not empty" in str(refusal)
        assert count(target, Token) == 1


def test_a_copy_that_differs_is_undone(source, postgres):
    url = postgres.new_database()
    with opened(url) as target:
        with psycopg.connect(url) as sql:
            sql.execute(
                "CREATE FUNCTION spoil() RETURNS trigger LANGUAGE plpgsql AS"
                " $$ BEGIN NEW.scope = 'admin'; RETURN NEW; END $$;"
                "CREATE TRIGGER spoil BEFORE INSERT ON tokens FOR EACH ROW EXECUTE FUNCTION spoil()"
            )
        with pytest.raises(CannotStart, match="tokens differs from the original"):
            copy(source, target)
        assert count(target, Token) == 0
