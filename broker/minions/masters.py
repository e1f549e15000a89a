"""Saves each Salt master's report, and describes the masters."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Annotated, TypedDict

from pydantic import Field
from sqlalchemy import delete, func, insert, select

from broker.auth import visibility
from broker.errors import Problem
from broker.minions import diagnosis, marks
from broker.model import KeyState, Principal
from broker.runtime import queries
from broker.runtime.queries import Time
from broker.runtime.runtime import Runtime
from broker.salt.engine.common import VERSION
from broker.store import tables
from broker.store.tables import Key, Master
from broker.store.transaction import Snapshot, Transaction, iso

SILENT_AFTER = timedelta(seconds=90)
# For the same sources, from tokens that are limited to projects.
MAX_MASTERS = 50


class Conflict(queries.Request):
    minion_id: queries.MinionId
    detail: str = Field(max_length=1000)


class Report(queries.Request):
    revision: queries.Revision
    """The revision of the last event that the master has applied."""
    sources: tuple[queries.Text, ...] = ()
    """Empty for all that its token sees."""
    salt_version: str | None = Field(None, max_length=100)
    engine_version: int = Field(1, ge=1, le=1_000_000)
    """From version 2, the engine reports joins and highstates."""
    fingerprint: queries.Fingerprint | None = None
    """Of the master's own public key."""
    problem: str | None = Field(None, max_length=2000)
    """Why it can't install any key."""
    conflicts: tuple[Conflict, ...] = Field((), max_length=10_000)
    """Approved keys that it would not install. Any other id is ignored."""
    unknown: tuple[queries.MinionId, ...] = Field((), max_length=10_000)
    """Keys that it installed and the broker no longer knows."""


class ConflictView(TypedDict):
    minion_id: str
    detail: str


class MasterView(TypedDict):
    name: Annotated[str, Field(examples=["salt-1"])]
    alive: bool
    reported_at: Time
    revision: int
    lag: Annotated[int, Field(description="Approvals and revocations that it has yet to apply.")]
    sources: list[str]
    salt_version: str | None
    engine_version: int
    outdated: Annotated[bool, Field(description="Its engine must be installed again.")]
    fingerprint: Annotated[str | None, Field(description="Of its key, which minions check.")]
    warnings: list[str]
    problem: str | None
    conflicts: list[ConflictView]
    unknown: list[str]


async def report(runtime: Runtime, who: Principal, name: str, said: Report) -> None:
    await marks.update(runtime, await runtime.write(_save, who, name, said))


async def forget(runtime: Runtime, who: Principal, name: str) -> None:
    await marks.update(runtime, await runtime.write(_delete, who, name))


def describe(db: Snapshot, who: Principal) -> list[MasterView]:
    seen = {source.name for source in visibility.sources(db.settings, who)}
    masters = [
        master
        for master in db.session.scalars(select(Master).order_by(Master.name))
        if who.projects is None or seen.intersection(master.sources)
    ]
    described: list[MasterView] = []
    for master in masters:
        shared = sorted(seen.intersection(master.sources))
        whole = diagnosis.sees_whole(db, who, master)
        behind = select(func.count()).where(
            Key.source.in_(shared), Key.approved_at.is_not(None), Key.revision > master.revision
        )
        conflicts = _conflicts(db, master.name)
        if not whole:
            conflicts = dict.fromkeys(_approved(db, shared, list(conflicts)), diagnosis.WITHHELD)
        peers = [other for other in masters if set(shared).intersection(other.sources)]
        described.append(
            {
                "name": master.name,
                "alive": db.now - master.reported_at < SILENT_AFTER,
                "reported_at": iso(master.reported_at),
                "revision": master.revision,
                "lag": db.session.scalars(behind).one(),
                "sources": shared,
                "salt_version": master.salt_version,
                "engine_version": master.engine_version,
                "outdated": master.engine_version < VERSION,
                "fingerprint": master.fingerprint,
                "warnings": list(_warnings(master, peers)),
                "problem": master.problem if whole or not master.problem else diagnosis.WITHHELD,
                "conflicts": [{"minion_id": i, "detail": conflicts[i]} for i in sorted(conflicts)],
                "unknown": master.unknown if whole else [],
            }
        )
    return described


def own(db: Snapshot, who: Principal, name: str) -> Master:
    master = db.session.get(Master, name)
    if master is None or not _may_change(db, who, master):
        raise _unknown(name)
    return master


def _unknown(name: str) -> Problem:
    return Problem(404, "unknown_master", f"No master reports as {name}.")


def _may_change(db: Snapshot, who: Principal, master: Master) -> bool:
    return all(who.sees(s.project) for s in db.settings.sources if s.name in master.sources)


def _warnings(master: Master, peers: Sequence[Master]) -> Iterator[str]:
    if master.engine_version < VERSION:
        lacks = "" if master.reports_joins else " Until then it reports no joins or highstates."
        yield (
            f"Its engine is version {master.engine_version}, and the broker's is {VERSION}. "
            f"Install it again with `broker salt install`, and restart the master.{lacks}"
        )
    if differs := diagnosis.different_keys(master, peers):
        yield differs


def _conflicts(db: Snapshot, name: str) -> dict[str, str]:
    query = select(tables.Conflict.minion_id, tables.Conflict.detail).filter_by(master=name)
    return dict(db.session.execute(query).all())


def _approved(db: Snapshot, sources: Sequence[str], minion_ids: Sequence[str]) -> list[str]:
    query = select(Key.minion_id, Key.source, Key.state)
    return [
        key.minion_id
        for key in queries.rows_for(db, query, Key.minion_id, minion_ids)
        if key.state is KeyState.APPROVED and key.source in sources
    ]


def _save(tx: Transaction, who: Principal, name: str, said: Report) -> marks.Scope:
    sources = sorted({s.name for s in visibility.sources(tx.settings, who, said.sources)})
    old = tx.session.get(Master, name)
    if old and not _may_change(tx, who, old):
        raise Problem(409, "name_taken", "Another master reports under this name. Choose another.")
    if who.projects is not None and not (old and sorted(old.sources) == sources):
        alike = [each for each in tx.session.scalars(select(Master.sources)) if each == sources]
        if len(alike) >= MAX_MASTERS:
            detail = f"{MAX_MASTERS} masters already report for these sources. Forget some."
            raise Problem(409, "too_many_masters", detail)

    # A revision from before a restore says nothing about the keys that are approved now.
    revision = said.revision if said.revision <= tx.revision else 0
    details = {conflict.minion_id: conflict.detail for conflict in said.conflicts}
    conflicts = {i: details[i] for i in _approved(tx, sources, list(details))}
    same_conflicts = conflicts == _conflicts(tx, name)
    only_advanced = old is None or (
        (old.sources, old.problem) == (sources, said.problem)
        and same_conflicts
        and old.revision <= revision
    )
    affected = {*sources, *(old.sources if old else ())}
    fields = said.model_dump(exclude={"sources", "conflicts"}) | {"revision": revision}
    master = tx.session.merge(Master(name=name, reported_at=tx.now, sources=sources, **fields))
    if not same_conflicts:
        tx.session.execute(delete(tables.Conflict).filter_by(master=name))
        if rows := [{"master": name, "minion_id": i, "detail": d} for i, d in conflicts.items()]:
            tx.session.execute(insert(tables.Conflict), rows)
    return marks.Scope(affected, only_advanced, master.reports_joins)


def _delete(tx: Transaction, who: Principal, name: str) -> marks.Scope:
    master = own(tx, who, name)
    if not diagnosis.sees_whole(tx, who, master):
        raise _unknown(name)
    tx.session.delete(master)  # with its conflicts, and the joins that it reported
    return marks.Scope([source.name for source in tx.settings.sources])
