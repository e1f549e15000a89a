"""Brings keys and their VMs up to date with the masters' reports: installed, joined, ready."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import func, or_, select
from sqlalchemy.orm import selectinload

from broker.instances import stages
from broker.model import KeyState
from broker.runtime import queries
from broker.runtime.runtime import Runtime
from broker.store.tables import Conflict, Instance, Key, Master, Minion
from broker.store.transaction import Snapshot, Transaction

_FIRST_JOIN = (
    select(func.min(Minion.joined_at))
    .where(Minion.ref == Key.ref, Minion.fingerprint == Key.fingerprint)
    .scalar_subquery()
)
_KEYS = (
    select(Key.ref, Key.fingerprint, Key.minion_id, Key.source, Key.revision, Instance.ready)
    .add_columns(Key.installed, Key.join_excused, Key.joined_at, _FIRST_JOIN.label("first_join"))
    .join_from(Key, Instance)
    .where(Key.state == KeyState.APPROVED)
)


class Scope(NamedTuple):
    """The keys whose marks a report may have changed."""

    sources: Collection[str]
    # The master has lost no key, so keys that are marked installed need no second look.
    only_advanced: bool = False
    reports_joins: bool = True


async def update(runtime: Runtime, scope: Scope) -> None:
    # In steps, so that a large fleet's first report holds up no other writer.
    for refs in queries.chunks(await runtime.read(_outdated, scope)):
        await runtime.write(mark, refs)


def mark(tx: Transaction, refs: Sequence[str]) -> None:
    query = select(Instance).where(Instance.ref.in_(refs)).options(selectinload(Instance.keys))
    vms = {vm.ref: vm for vm in tx.session.scalars(query)}
    rows = queries.rows_for(tx, _KEYS, Key.ref, refs)
    for row, marks in list(_corrections(tx, list(rows))):
        key = vms[row.ref].keys[row.fingerprint]
        key.installed, key.join_excused, key.joined_at = marks
        stages.restage(tx, vms[row.ref])


def _outdated(db: Snapshot, scope: Scope) -> list[str]:
    query = _KEYS.where(Key.source.in_(scope.sources))
    if scope.only_advanced:
        unmarked = ~Key.installed
        query = query.where(unmarked if scope.reports_joins else or_(unmarked, ~Key.join_excused))
    return [row.ref for row, _ in _corrections(db, queries.records(db, query))]


def _corrections(db: Snapshot, keys: Sequence[Any]) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Each key whose marks are wrong, with the right ones."""
    masters = db.session.scalars(select(Master)).all()
    by_source = {s: [m for m in masters if s in m.sources] for s in {key.source for key in keys}}
    query, ids = select(Conflict.master, Conflict.minion_id), [key.minion_id for key in keys]
    conflicts = set(map(tuple, queries.rows_for(db, query, Conflict.minion_id, ids)))
    for key in keys:
        having = [
            master
            for master in by_source[key.source]
            if not master.problem
            and master.revision >= key.revision
            and (master.name, key.minion_id) not in conflicts
        ]
        excused = key.join_excused or any(not master.reports_joins for master in having)
        marks = bool(having), excused, key.first_join
        # Until it joins, a VM can be ready only if no master reports for its source.
        # Its stage must be worked out again if `ready` may disagree with that.
        need_changed = not (excused or key.joined_at) and key.ready == bool(by_source[key.source])
        if need_changed or marks != (key.installed, key.join_excused, key.joined_at):
            yield key, marks
