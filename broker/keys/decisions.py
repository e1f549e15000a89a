"""Puts a VM's case to the trust rules, and stores what they decide together with its events."""

from collections.abc import Callable
from dataclasses import fields

from sqlalchemy import ColumnElement, or_, select

from broker.events.types import EventType
from broker.instances import why
from broker.keys import trust, views
from broker.keys.reasons import Reason
from broker.model import KeyState, Revocation
from broker.store.tables import Ban, Instance, Key
from broker.store.transaction import Snapshot, Transaction

Rule = Callable[[trust.Case], tuple[trust.Key, ...]]

# Bulk acts decide this many keys in a transaction, so that no other writer waits long.
AT_ONCE = 50

_FIELDS = [field.name for field in fields(trust.Key)]


def decide(tx: Transaction, vm: Instance, rule: Rule, new_digest: str | None = None) -> None:
    """Apply a rule to a VM, then look again at the holds on other VMs that its outcome bears on."""
    before = case(tx, vm, new_digest)
    changed = _store(tx, vm, before.keys, rule(before))
    why.restage(tx, vm)
    if bearing := [key for key in changed if key.approved_at]:
        minion_ids, digests = {key.minion_id for key in bearing}, {key.digest for key in bearing}
        review_vms_with(
            tx,
            or_(Key.minion_id.in_(minion_ids), Key.digest.in_(digests)),
            or_(Key.state == KeyState.HELD, Key.revoked_because == Revocation.GONE),
            Instance.gone_at.is_(None),
        )


def review_vms_with(tx: Transaction, *of_a_key: ColumnElement[bool]) -> None:
    # Of several VMs that want one minion id, the first to ask has it.
    vms = select(Instance).join(Instance.keys).where(*of_a_key).order_by(Key.first_seen_at)
    for vm in tx.session.scalars(vms).unique().all():
        decide(tx, vm, trust.review)


def case(db: Snapshot, vm: Instance, new_digest: str | None = None) -> trust.Case:
    keys = tuple(map(_as_value, vm.keys.values()))
    digests = {new_digest, *(key.digest for key in keys)} - {None}
    precedents = select(Key.__table__).where(
        or_(Key.minion_id == vm.minion_id, Key.digest.in_(digests)),
        Key.approved_at.is_not(None),
        Key.ref != vm.ref,
    )
    db.session.flush()
    bans = db.session.execute(
        select(Ban.digest, Ban.lifted_at).where(Ban.digest.in_(digests))
    ).all()
    return trust.Case(
        now=db.now,
        keys=keys,
        minion_id=vm.minion_id,
        source_name=vm.source,
        source=db.settings.source(vm.source) if vm.selected else None,
        service_account=vm.service_account,
        gone=vm.gone_at is not None,
        precedents=[_as_value(row) for row in db.session.execute(precedents)],
        banned_digests={digest for digest, lifted_at in bans if not lifted_at},
        configured_sources={source.name for source in db.settings.sources},
        lifted_bans={digest: lifted_at for digest, lifted_at in bans if lifted_at},
    )


def _as_value(row: object) -> trust.Key:
    values = {name: getattr(row, name) for name in _FIELDS}
    return trust.Key(**{**values, "reasons": tuple(map(Reason, values["reasons"]))})


def _store(
    tx: Transaction, vm: Instance, before: tuple[trust.Key, ...], after: tuple[trust.Key, ...]
) -> list[trust.Key]:
    old = {key.fingerprint: key for key in before}
    for dropped in old.keys() - {key.fingerprint for key in after}:
        del vm.keys[dropped]
    changed = [key for key in after if key != old.get(key.fingerprint)]
    # The old key steps down before the new one steps up: for the constraints, and for readers.
    for key in sorted(changed, key=lambda key: key.pinned):
        tx.session.flush()
        row = vm.keys.get(key.fingerprint) or Key(fingerprint=key.fingerprint)
        for name in _FIELDS:
            setattr(row, name, getattr(key, name))
        row.reasons = list(key.reasons)
        vm.keys[key.fingerprint] = row
        was = old.get(key.fingerprint)
        if was is None or (was.decided_at, was.source) != (key.decided_at, key.source):
            row.revision, row.installed = tx.revision + 1, False
            tx.emit(EventType(f"key.{key.state}"), views.key(vm, row), vm.ref, key.decided_by)
    return changed
