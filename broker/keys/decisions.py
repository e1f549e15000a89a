"""Loads what the trust rules need about a VM, and stores their decisions with an event each."""

from collections.abc import Callable
from dataclasses import fields

from sqlalchemy import ColumnElement, or_, select

from broker.events.types import EventType
from broker.instances import why
from broker.keys import trust, views
from broker.keys.reasons import Reason
from broker.model import KeyState, Principal, Revocation
from broker.runtime import queries
from broker.store.tables import Ban, Instance, Key
from broker.store.transaction import Snapshot, Transaction

Rule = Callable[[trust.Case], tuple[trust.Key, ...]]

# An action on many keys commits this many at a time, so that no other writer waits long.
AT_ONCE = 50

_FIELDS = [field.name for field in fields(trust.Key)]


def decide(tx: Transaction, vm: Instance, rule: Rule, new_digest: str | None = None) -> None:
    """Apply a rule to a VM, then review the held keys that share its minion id or a key."""
    before = case(tx, vm, new_digest)
    changed = _store(tx, vm, before.keys, rule(before))
    why.restage(tx, vm)
    if relevant := [key for key in changed if key.approved_at]:
        minion_ids, digests = {key.minion_id for key in relevant}, {key.digest for key in relevant}
        review_vms_with(
            tx,
            or_(Key.minion_id.in_(minion_ids), Key.digest.in_(digests)),
            or_(Key.state == KeyState.HELD, Key.revoked_because == Revocation.GONE),
            Instance.gone_at.is_(None),
        )


def review_vms_with(tx: Transaction, *key_conditions: ColumnElement[bool]) -> None:
    # Of several VMs that want one minion id, the first to publish a key gets it.
    vms = select(Instance).join(Instance.keys).where(*key_conditions).order_by(Key.first_seen_at)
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


def operator(db: Snapshot, who: Principal, case: trust.Case) -> trust.Operator:
    if who.projects is None:
        return trust.Operator(who.name)
    digests = {key.digest for key in case.keys}
    keys = select(Key).join(Instance).where(~queries.seen_by(who, Instance.project))
    keys = keys.where(or_(Key.minion_id == case.minion_id, Key.digest.in_(digests)))
    bans = select(Ban.digest).where(Ban.digest.in_(digests), ~queries.seen_by(who, Ban.project))
    unseen_keys = [_as_value(row) for row in db.session.scalars(keys)]
    return trust.Operator(who.name, unseen_keys, db.session.scalars(bans).all())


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
    # Revoke the old key before approving the new one: the constraints and the masters need that.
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
