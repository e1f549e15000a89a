"""The master's own record of the decisions that it applied, in SQLite."""

import fcntl
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from broker.salt.engine.common import Json, Problem
from broker.salt.engine.rules import Decision, bare, in_force, latest

LEDGER = "bootstrap_broker.db"
# A fleet's keys are rotated one by one. This long without another, the fleet counts as done.
QUIET_SECONDS = 60


def key_folder(opts: Json) -> Path:
    driver = opts.get("keys.cache_driver", "localfs_key")
    if driver != "localfs_key":
        raise Problem(
            f"this master keeps its keys in {driver!r}, which the engine can't serve. "
            "Set keys.cache_driver to localfs_key, Salt's default."
        )
    return Path(opts["cluster_pki_dir"] if opts.get("cluster_id") else opts["pki_dir"])


class Ledger:
    """It also keeps what is left to do after a revocation: rotate the AES key, and clear caches."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        with suppress(sqlite3.OperationalError):  # only version 1 of the engine used that name
            db.execute("ALTER TABLE decisions RENAME COLUMN verdict TO outcome")
        db.executescript("""
            BEGIN;
            CREATE TABLE IF NOT EXISTS decisions (
                minion_id, instance, place, key, outcome, at, by_operator, bare_key,
                UNIQUE (instance, at, outcome, bare_key, minion_id));
            CREATE INDEX IF NOT EXISTS last_for_id ON decisions (minion_id, outcome, at);
            CREATE INDEX IF NOT EXISTS last_for_key
                ON decisions (bare_key, by_operator, outcome, at);
            CREATE TABLE IF NOT EXISTS rotation AS SELECT 0 AS owed, 0 AS urgent, 0.0 AS last;
            CREATE TABLE IF NOT EXISTS replacements (at);
            CREATE TABLE IF NOT EXISTS stale_caches (minion_id PRIMARY KEY);
            CREATE TABLE IF NOT EXISTS stale_pillars (minion_id PRIMARY KEY);
            CREATE TABLE IF NOT EXISTS facts (instance PRIMARY KEY, facts);
            CREATE TABLE IF NOT EXISTS served (minion_id PRIMARY KEY, bare_key, instance);
            COMMIT;
        """)

    def add(self, new: Decision) -> None:
        row = (*new, bare(new.key))
        self.db.execute("INSERT OR IGNORE INTO decisions VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)

    def where(self, condition: str, *values: object) -> list[Decision]:
        rows = self.db.execute(f"SELECT * FROM decisions WHERE {condition}", values)
        return [Decision._make(row[:-1]) for row in rows]

    def of_vm(self, instance: str) -> list[Decision]:
        return self.where("instance = ?", instance)

    def of_id(self, minion_id: str) -> list[Decision]:
        """The history of the VM that was last approved for this id. Earlier VMs change nothing."""
        last = "minion_id = ? AND outcome = 'approved' ORDER BY at DESC LIMIT 1"
        return self.where(f"instance = (SELECT instance FROM decisions WHERE {last})", minion_id)

    def about(self, new: Decision) -> list[Decision]:
        """All that the rules need to judge `new`. It doesn't grow as an id or a key is reused."""
        past = self.of_id(new.minion_id) + self.of_vm(new.instance)
        last = "bare_key = ? AND by_operator = ? AND outcome = ? ORDER BY at DESC LIMIT 1"
        for outcome in ("approved", "revoked", "replaced", "banned", "unbanned"):
            past += self.where(last, bare(new.key), True, outcome)
        return past + self.where(last, bare(new.key), False, "replaced")

    def approval(self, minion_id: str) -> Decision | None:
        return in_force(minion_id, self.of_id(minion_id))

    def approvals(self) -> list[Decision]:
        ids = self.db.execute("SELECT DISTINCT minion_id FROM decisions").fetchall()
        return [approval for (minion_id,) in ids if (approval := self.approval(minion_id))]

    def last_use(self, key: str, minion_id: str | None) -> Decision | None:
        """The last approval of this key, or the end of one. For None, under any id."""
        used = "bare_key = ? AND outcome IN ('approved', 'gone', 'revoked', 'replaced')"
        return latest(d for d in self.where(used, bare(key)) if minion_id in (None, d.minion_id))

    def cut_off(self, minion_id: str, because: Decision) -> None:
        if because.outcome == "replaced" and not because.by_operator:
            self.db.execute("INSERT INTO replacements VALUES (?)", (time.time(),))
        else:
            urgent = because.outcome != "gone"
            self.db.execute("UPDATE rotation SET owed = 1, urgent = urgent OR ?", (urgent,))
        self.mark_stale(minion_id)

    def mark_stale(self, minion_id: str) -> None:
        self.db.execute("INSERT OR IGNORE INTO stale_caches VALUES (?)", (minion_id,))

    def clear_stale(self, table: str, forget: Callable[[set[str]], None]) -> None:
        if ids := {minion_id for (minion_id,) in self.db.execute(f"SELECT * FROM {table}")}:
            forget(ids)
            self.db.execute(f"DELETE FROM {table}")
            self.db.commit()

    def rotate_if_due(self, rotate: Callable[[], None], rotate_seconds: float) -> None:
        owed, urgent, last = self.db.execute("SELECT * FROM rotation").fetchone()
        oldest, newest = self.db.execute("SELECT min(at), max(at) FROM replacements").fetchone()
        waits = [(last, rotate_seconds)] if owed else []
        waits += [(oldest, rotate_seconds), (newest, QUIET_SECONDS)] if oldest else []
        if urgent or any(abs(time.time() - since) >= seconds for since, seconds in waits):
            rotate()
            self.db.execute("DELETE FROM replacements")
            self.db.execute("UPDATE rotation SET owed = 0, urgent = 0, last = ?", (time.time(),))
            self.db.commit()

    def take_over(self, path: Path) -> None:
        """Merge in the ledger that a master kept before it shared its cluster's."""
        with closing(sqlite3.connect(path)) as own:
            Ledger(own)  # an older engine's lacks some tables
        self.db.execute("ATTACH ? AS own", (str(path),))
        self.db.executescript("""
            INSERT OR IGNORE INTO main.decisions SELECT * FROM own.decisions;
            UPDATE main.rotation SET urgent = urgent OR (SELECT owed FROM own.rotation);
            INSERT INTO main.replacements SELECT * FROM own.replacements;
            INSERT OR IGNORE INTO main.facts SELECT * FROM own.facts;
            DETACH own;
        """)
        path.rename(path.with_suffix(".merged"))


@contextmanager
def locked_ledger(opts: Json) -> Iterator[Ledger]:
    """The ledger and its lock lie beside the keys, so the masters of a cluster share all three.

    Otherwise a master that is behind would put back a key that another has just revoked.
    """
    path, own = key_folder(opts) / LEDGER, Path(opts["pki_dir"], LEDGER)
    with path.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            with closing(sqlite3.connect(path)) as db:
                ledger = Ledger(db)
                if own.exists() and not own.samefile(path):
                    ledger.take_over(own)
                yield ledger
        except sqlite3.Error as error:
            raise Problem(
                f"can't use {path}: {error}. Check its owner and the free space, or restore it."
            ) from error
