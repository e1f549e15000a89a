"""Saves each Salt master's report, and marks the approved keys that a master has installed."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Annotated

from pydantic import Field
from sqlalchemy import ColumnElement, and_, false, or_, select
from sqlalchemy.orm import selectinload
from typing_extensions import TypedDict

from broker.auth import visibility
from broker.config import Source
from broker.errors import Problem
from broker.instances import why
from broker.model import KeyState, Principal
from broker.runtime import queries
from broker.runtime.queries import Time
from broker.runtime.runtime import Runtime
from broker.store.tables import Instance, Key, Master
from broker.store.transaction import Snapshot, Transaction, iso

SILENT_AFTER = timedelta(seconds=90)


class Conflict(queries.Request):
    minion_id: queries.MinionId
    detail: str = Field(max_length=1000)


class Report(queries.Request):
    revision: queries.Revision
    """The revision of the last event that the master has applied."""
    sources: tuple[queries.Text, ...] = ()
    """Empty for all that its token sees."""
    salt_version: str | None = Field(None, max_length=100)
    problem: str | None = Field(None, max_length=2000)
    """Why it can't install any key."""
    conflicts: tuple[Conflict, ...] = Field((), max_length=10_000)
    """Approved keys that it would not install."""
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
    problem: str | None
    conflicts: list[ConflictView]
    unknown: list[str]


async def report(runtime: Runtime, who: Principal, name: str, said: Report) -> None:
    only_advanced = await runtime.write(_save, who, name, said)
    await _mark_installed(runtime, only_advanced)


async def forget(runtime: Runtime, who: Principal, name: str) -> None:
    await runtime.write(_delete, who, name)
    await _mark_installed(runtime, only_advanced=False)


def describe(db: Snapshot, who: Principal) -> list[MasterView]:
    seen = {source.name for source in visibility.sources(db.settings, who)}
    described: list[MasterView] = []
    for master in db.session.scalars(select(Master).order_by(Master.name)):
        shared = sorted(seen.intersection(master.sources))
        whole = _sees_whole(db, who, master)
        if not shared and not whole:
            continue
        theirs = select(Key.minion_id).where(Key.source.in_(shared), Key.approved_at.is_not(None))
        conflicts = set(master.conflicts)
        if not whole:
            conflicts = set(db.session.scalars(theirs.where(Key.minion_id.in_(conflicts))))
        described.append(
            {
                "name": master.name,
                "alive": db.now - master.reported_at < SILENT_AFTER,
                "reported_at": iso(master.reported_at),
                "revision": master.revision,
                "lag": len(db.session.execute(theirs.where(Key.revision > master.revision)).all()),
                "sources": shared,
                "salt_version": master.salt_version,
                "problem": master.problem,
                "conflicts": [
                    {"minion_id": minion_id, "detail": master.conflicts[minion_id]}
                    for minion_id in sorted(conflicts)
                ],
                "unknown": master.unknown if whole else [],
            }
        )
    return described


def _served(db: Snapshot, master: Master) -> list[Source]:
    return [source for source in db.settings.sources if source.name in master.sources]


def _sees_whole(db: Snapshot, who: Principal, master: Master) -> bool:
    served = _served(db, master)
    return who.projects is None or (bool(served) and all(who.sees(s.project) for s in served))


def _save(tx: Transaction, who: Principal, name: str, said: Report) -> bool:
    """Returns whether every key that counted as installed still does."""
    names = [source.name for source in visibility.sources(tx.settings, who, said.sources)]
    conflicts = {conflict.minion_id: conflict.detail for conflict in said.conflicts}
    old = tx.session.get(Master, name)
    if old and not all(who.sees(source.project) for source in _served(tx, old)):
        raise Problem(409, "name_taken", "Another master reports under this name. Choose another.")
    only_advanced = old is None or (
        (old.sources, old.conflicts, old.problem) == (names, conflicts, said.problem)
        and old.revision <= said.revision
    )
    fields = said.model_dump(include={"revision", "salt_version", "problem"})
    tx.session.merge(
        Master(
            name=name,
            reported_at=tx.now,
            sources=names,
            conflicts=conflicts,
            unknown=list(said.unknown),
            **fields,
        )
    )
    return only_advanced


def _delete(tx: Transaction, who: Principal, name: str) -> None:
    master = tx.session.get(Master, name)
    if master is None or not _sees_whole(tx, who, master):
        raise Problem(404, "unknown_master", f"No master reports as {name}.")
    tx.session.delete(master)


async def _mark_installed(runtime: Runtime, only_advanced: bool) -> None:
    # In steps, so that a large fleet's first report holds up no other writer.
    for refs in queries.chunks(await runtime.read(_wrongly_marked, only_advanced)):
        await runtime.write(_mark, refs)


def _is_installed(db: Snapshot) -> ColumnElement[bool]:
    """On at least one master. `why` warns of any other that lacks it."""
    has_it = (
        and_(
            Key.source.in_(master.sources),
            Key.revision <= master.revision,
            Key.minion_id.not_in(list(master.conflicts)),
        )
        for master in db.session.scalars(select(Master).where(Master.problem.is_(None)))
    )
    return or_(false(), *has_it)


def _wrongly_marked(db: Snapshot, only_advanced: bool) -> Sequence[str]:
    installed = _is_installed(db)
    wrong = and_(~Key.installed, installed)
    if not only_advanced:
        wrong = or_(wrong, and_(Key.installed, ~installed))
    return db.session.scalars(select(Key.ref).where(Key.state == KeyState.APPROVED, wrong)).all()


def _mark(tx: Transaction, refs: Sequence[str]) -> None:
    query = (
        select(Instance, Key, _is_installed(tx))
        .join(Instance.keys)
        .where(Instance.ref.in_(refs), Key.state == KeyState.APPROVED)
        .options(selectinload(Instance.keys))
    )
    for vm, key, installed in tx.session.execute(query).all():
        key.installed = bool(installed)
        why.restage(tx, vm)
