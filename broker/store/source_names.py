"""Remembers what sources were called, so that a filter by source outlasts a renaming.

Two names stand for one source if they select the same labels in the same project.
"""

from collections.abc import Iterable

from sqlalchemy import select

from broker.config import Source
from broker.store.tables import SourceName
from broker.store.transaction import Snapshot, Transaction


def record(tx: Transaction) -> None:
    known = {row.name: row for row in tx.session.scalars(select(SourceName))}
    for source in tx.settings.sources:
        row = known.get(source.name) or SourceName(name=source.name)
        row.project, row.labels = source.project, source.labels
        tx.session.add(row)


def last_known(db: Snapshot, name: str) -> Source | SourceName | None:
    return db.settings.source(name) or db.session.get(SourceName, name)


def present(db: Snapshot, name: str) -> str | None:
    """What the source is called now, or None if it was removed."""
    if db.settings.source(name):
        return name
    old = db.session.get(SourceName, name)
    return next((new.name for new in db.settings.sources if old and _same(old, new)), None)


def with_other_names(db: Snapshot, names: Iterable[str]) -> set[str]:
    """Every name that events of these sources may carry."""
    wanted = [source for name in names if (source := last_known(db, name))]
    known = db.session.scalars(select(SourceName))
    return {*names, *(row.name for row in known if any(_same(row, one) for one in wanted))}


def _same(one: SourceName, other: Source | SourceName) -> bool:
    return (one.project, one.labels) == (other.project, other.labels)
