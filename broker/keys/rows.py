"""Turns rows into the rules' values, and stores the rules' decisions with an event for each."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, select

from broker.events.types import EventType
from broker.instances import stages, updates
from broker.instances.views import description
from broker.keys import views
from broker.keys.case import Ban, Case, Key
from broker.keys.reasons import Reason
from broker.model import KeyState
from broker.store import tables
from broker.store.transaction import Snapshot, Transaction

_FIELDS = [field.name for field in fields(Key)]
_MADE_WAY = "a key was revoked or unpinned"
_LOGGED = ("minion_id", "source", "fingerprint", "reasons", "overruled", "revoked_because")


class Audit(NamedTuple):
    """What the events of an operator's action say about it."""

    actor: str
    # Of the key that the operator named.
    fingerprint: str
    note: str | None
    overruled: tuple[Reason, ...]


def as_key(row: object) -> Key:
    values = {name: getattr(row, name) for name in _FIELDS}
    return Key(**{**values, "reasons": tuple(map(Reason, values["reasons"]))})


def load_keys(db: Snapshot, *conditions: ColumnElement[bool]) -> list[Key]:
    query = select(*(getattr(tables.Key, name) for name in _FIELDS)).where(*conditions)
    return [as_key(row) for row in db.session.execute(query)]


def load_bans(db: Snapshot, digests: set[str | None]) -> dict[str | None, Ban]:
    found = db.session.scalars(select(tables.Ban).where(tables.Ban.digest.in_(digests)))
    return {b.digest: Ban(b.project, b.banned_at, b.banned_by, b.lifted_at) for b in found}


def needs_event(was: Key | None, key: Key) -> bool:
    """Whether a change is one that masters must hear of."""
    return was is None or (was.decided_at, was.source) != (key.decided_at, key.source)


def store_key(
    tx: Transaction, vm: tables.Instance, was: Key | None, key: Key, audit: Audit | None
) -> None:
    # The constraints allow one pinned key and one approved key, so the old must be written first.
    if key.state is not KeyState.REVOKED and tx.session.info.pop(_MADE_WAY, False):
        tx.session.flush()
    row = vm.keys.get(key.fingerprint) or tables.Key()
    for name in _FIELDS:
        setattr(row, name, getattr(key, name))
    row.reasons = list(key.reasons)
    vm.keys[key.fingerprint] = row
    if needs_event(was, key):
        row.revision, row.installed = tx.revision + 1, False
        # A record still names its operator when the broker later updates it.
        decided = was and was.decided_at != key.decided_at and (audit or was.state != key.state)
        actor = key.decided_by if decided else None
        _emit(tx, EventType(f"key.{key.state}"), vm, views.key(vm, row), actor, audit)
    if was and was.pinned and (not key.pinned or key.state is KeyState.REVOKED):
        tx.session.info[_MADE_WAY] = True


def store_ban(tx: Transaction, vm: tables.Instance, ban: Ban, audit: Audit) -> None:
    row = vm.keys[audit.fingerprint]
    tx.session.merge(tables.Ban(digest=row.digest, **asdict(ban)))
    kind = EventType.KEY_UNBANNED if ban.lifted_at else EventType.KEY_BANNED
    _emit(tx, kind, vm, {**views.key(vm, row), "decided_by": audit.actor}, audit.actor, audit)


def store_vm(tx: Transaction, vm: tables.Instance, case: Case, actor: str | None) -> None:
    if (vm.minion_id, vm.key_flag) != (case.minion_id, case.flag):
        before = description(vm)
        vm.id_is_kept |= vm.minion_id != case.minion_id  # only an adoption changes it here
        vm.minion_id, vm.key_flag = case.minion_id, case.flag
        updates.announce(tx, vm, before, actor)
    stages.restage(tx, vm)


def _emit(
    tx: Transaction,
    kind: EventType,
    vm: tables.Instance,
    key: Mapping[str, Any],
    actor: str | None,
    audit: Audit | None,
) -> None:
    note = audit.note if actor and audit else None
    if kind is EventType.KEY_APPROVED:
        key = {**key, "overruled": audit.overruled if actor and audit else ()}
    tx.emit(kind, key, vm.ref, actor, note)
    logged = {name: key[name] for name in _LOGGED if key.get(name)}
    tx.log(kind, vm=vm.ref, **logged, actor=actor, note=note)
