"""The master's own record of the decisions that it applied, in SQLite."""

import sqlite3
import time
from collections.abc import Callable

from broker.salt.engine.rules import Decision


class Ledger:
    """Also keeps whether a new AES key is still needed, to cut off a revoked minion."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        db.executescript("""
            CREATE TABLE IF NOT EXISTS decisions (
                minion_id, instance, place, key, outcome, at, by_operator, bare_key,
                UNIQUE (instance, at, outcome, bare_key, minion_id));
            CREATE INDEX IF NOT EXISTS by_minion_id ON decisions (minion_id);
            CREATE INDEX IF NOT EXISTS by_key ON decisions (bare_key);
            CREATE TABLE IF NOT EXISTS rotation AS SELECT 0 AS owed, 0 AS urgent, 0.0 AS last;
        """)

    def add(self, new: Decision) -> None:
        row = (*new, "".join(new.key.split()))
        self.db.execute("INSERT OR IGNORE INTO decisions VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)

    def about(self, minion_id: str, instance: str = "", key: str = "") -> list[Decision]:
        """The history of every VM that has had this id, and of one more VM and key."""
        rows = self.db.execute(
            "SELECT * FROM decisions WHERE instance = ? OR bare_key = ?"
            " OR instance IN (SELECT instance FROM decisions WHERE minion_id = ?)",
            (instance, "".join(key.split()), minion_id),
        )
        return [Decision._make(row[:-1]) for row in rows]

    def ids_of(self, instance: str) -> list[str]:
        query = "SELECT DISTINCT minion_id FROM decisions WHERE instance = ?"
        return [minion_id for (minion_id,) in self.db.execute(query, (instance,))]

    def owe_rotation(self, urgent: bool) -> None:
        self.db.execute("UPDATE rotation SET owed = 1, urgent = urgent OR ?", (urgent,))

    def rotate_if_due(self, rotate: Callable[[], None], rotate_seconds: float) -> None:
        owed, urgent, last = self.db.execute("SELECT * FROM rotation").fetchone()
        if urgent or (owed and abs(time.time() - last) >= rotate_seconds):
            rotate()
            self.db.execute("UPDATE rotation SET owed = 0, urgent = 0, last = ?", (time.time(),))
            self.db.commit()
