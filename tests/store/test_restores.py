"""After a restore, no reader takes the new history for the one that was lost."""

import shutil
import sqlite3
import subprocess
from contextlib import closing

import psycopg
import pytest

from broker.auth import tokens
from tests.hooks.endpoints import Hook
from tests.store.samples import FORMATS
from tests.support.broker import COMMAND, PROJECT, on_both_databases
from tests.support.receiver import LOOPBACK, emit


def db(url, *arguments):
    command = [COMMAND, "db", *map(str, arguments)]
    return subprocess.check_output(command, env={"BROKER_DATABASE": url}, text=True)


def status_after(broker, revision, http=None):
    return (http or broker.http).get("/v1/events", params={"after": revision}).status_code


@on_both_databases
def test_revisions_that_a_restore_lost_are_refused(start_broker, receiver, tmp_path, postgres):
    broker = start_broker(webhooks=LOOPBACK)
    limited = broker.client(broker.create_token("leaked", "read", projects=[PROJECT]))
    hook = Hook(broker, receiver.url, sources=[PROJECT])
    kept = hook.until(cursor=emit(broker, 3)[-1])["cursor"]
    backup = tmp_path / "backup.db"
    db(broker.settings["database"], "backup", backup)
    broker.http.delete("/v1/tokens/leaked")
    lost = emit(broker, 4)
    hook.until(lag=0)

    # Each restore also loses what the one before it went on to do.
    for target in (f"sqlite:///{tmp_path}/restored.db", postgres.new_database(), None):
        broker.stop()
        if target:
            assert "leaked" in db(f"sqlite:///{backup}", "copy", target)
        receiver.deliveries.clear()
        broker.restart(database=target or f"sqlite:///{backup}")
        fresh = emit(broker, 10)

        assert {status_after(broker, revision) for revision in lost} == {410}
        assert {status_after(broker, revision) for revision in (0, kept, *fresh)} == {200}
        mark, *rest = limited.get("/v1/events", params={"after": kept}).json()["events"]
        assert (mark["type"], mark["data"]["last_revision"]) == ("database.restored", kept)
        assert [event["revision"] for event in rest] == fresh
        hook.until(lag=0)
        assert receiver.revisions == [mark["revision"], *fresh]
        hook.do("replay", 410, after=lost[-1])
        lost += [fresh[0], fresh[-1]]
    assert max(lost) < 2**53


@on_both_databases
def test_a_copy_by_other_tools_is_noticed_and_a_restart_is_not(broker, backend, tmp_path):
    emit(broker, 2)
    broker.restart()
    assert emit(broker) == [3]
    broker.stop()
    if backend == "sqlite":
        copy = f"sqlite:///{shutil.copy(tmp_path / 'broker.db', tmp_path / 'copy.db')}"
    else:
        copy = broker.settings["database"]
        with psycopg.connect(copy) as sql:  # as loading a dump does
            sql.execute("ALTER TABLE head RENAME TO dump; CREATE TABLE head AS TABLE dump")

    # Even a command that runs before any broker must not use a lost revision.
    broker.settings["database"] = copy
    with broker.open_database() as database, database.write() as tx:
        tokens.create(tx, tokens.OWNER, tokens.NewToken(name="early", scope="read"))
    broker.start()
    assert [status_after(broker, revision) for revision in (3, 4)] == [200, 410]


def test_a_rollback_in_place_can_be_declared(broker, caplog):
    broker.stop()
    name = f"admin-{broker.settings['port']}"
    assert name in db(broker.settings["database"], "restored")
    broker.start()
    emit(broker, 3)
    assert status_after(broker, 2) == 410
    assert name in caplog.text


@pytest.mark.parametrize("served_before", [False, True])
def test_a_released_backup_is_noticed_and_an_upgrade_is_not(start_broker, tmp_path, served_before):
    file = shutil.copy(FORMATS / "0002.sqlite", tmp_path / "old.db")
    with closing(sqlite3.connect(file)) as old:
        if served_before:
            old.execute("PRAGMA journal_mode = WAL")
    broker = start_broker(database=f"sqlite:///{file}")
    assert bool(broker.events(types="database.restored")) != served_before
    # Events from before the upgrade can be searched too.
    assert "key.approved" in [event["type"] for event in broker.events(name="deleted")]
    [ban] = broker.events(types="key.banned")
    assert ban in broker.events(actor=ban["actor"], instance_id=ban["data"]["instance_id"])
