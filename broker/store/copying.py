"""Moves everything from one database to another, of either kind, and proves that it arrived."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, Table, delete, exc, insert, select

from broker.errors import CannotStart, Problem
from broker.store import restores
from broker.store.database import Database, cause
from broker.store.tables import Head, metadata

ROWS_AT_ONCE = 500


class _Tally(NamedTuple):
    rows: int = 0
    # A sum, so that the order of the rows doesn't matter.
    checksum: int = 0

    def including(self, rows: Sequence[Row[Any]]) -> _Tally:
        digests = (hashlib.sha256(repr(tuple(row)).encode()).digest() for row in rows)
        return _Tally(self.rows + len(rows), self.checksum + sum(map(int.from_bytes, digests)))


def copy(source: Database, target: Database) -> dict[str, int]:
    """Returns the rows by table. A served file is refused: its later changes would be lost."""
    with source.backend.serving("Stop it first, or copy a backup."):
        return copy_snapshot(source, target, moving=True)


def copy_snapshot(
    source: Database, target: Database, *, moving: bool = False, without: Sequence[str] = ()
) -> dict[str, int]:
    """All or nothing: the target commits only once it reads back what the source gave."""
    try:
        with source.read() as db, target.write() as tx:
            reader, writer = db.connection, tx.connection
            if _holds_data(writer):
                raise CannotStart(
                    f"The database {target.backend.name} is not empty. Copy into a new one."
                )
            writer.execute(delete(Head))
            tables = [table for table in metadata.sorted_tables if table.name not in without]
            rows = {table.name: _copy_table(table, reader, writer) for table in tables}
            takes_over = moving and not source.is_copy(db)
            home = target.backend.identity(writer) if takes_over else restores.NOWHERE
            restores.set_home(writer, home)
            target.backend.after_loading(writer)
            return rows
    except (Problem, exc.DBAPIError) as error:
        raise CannotStart(
            f"Can't copy the database {source.backend.name}: {cause(error)}. Nothing was changed."
        ) from error


def _holds_data(connection: Connection) -> bool:
    tables = set(metadata.sorted_tables) - {Head.__table__}
    return bool(connection.scalar(select(Head.revision))) or any(
        connection.execute(select(table).limit(1)).first() for table in tables
    )


def _copy_table(table: Table, reader: Connection, writer: Connection) -> int:
    sent = arrived = _Tally()
    for rows in _batches(reader, table):
        writer.execute(insert(table), [row._asdict() for row in rows])
        sent = sent.including(rows)
    for rows in _batches(writer, table):
        arrived = arrived.including(rows)
    if arrived != sent:
        raise CannotStart(
            f"The copy of the table {table.name} differs from the original, so it was undone. "
            "Check the target for triggers, and its disk for faults."
        )
    return sent.rows


def _batches(connection: Connection, table: Table) -> Iterator[Sequence[Row[Any]]]:
    return connection.execute(select(table).execution_options(yield_per=ROWS_AT_ONCE)).partitions()
