"""Applies the rules for host keys to a VM, and stores the result with its events."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Annotated

from pydantic import Field
from sqlalchemy import select
from sqlalchemy.orm import selectinload

from broker.errors import Problem
from broker.events.types import EventType
from broker.instances import listing
from broker.instances.facts import Reading
from broker.keys.reasons import Refusal
from broker.model import Principal, is_ready
from broker.runtime import queries
from broker.runtime.jobs import HeldLease
from broker.ssh import parsing, rules, views
from broker.store.tables import HostKeys, Instance
from broker.store.transaction import Snapshot, Transaction

# Pinned in one commit, so that no other writer waits long.
AT_ONCE = 100

Fingerprint = Annotated[
    str,
    queries.shaped(
        "SHA256:[A-Za-z0-9+/]{43}",
        "SHA256: and 43 more characters, as `ssh-keygen -l` prints it",
        "SHA256:uNiVztksCsDhcc0u9e8BujQXVUpKZIDTMczCvj3tD2s",
    ),
]

_FIELDS = [field.name for field in fields(rules.State)]


class Acceptance(queries.Noted):
    fingerprints: list[Fingerprint] = Field(min_length=1, max_length=len(parsing.TYPES))
    """Of the new keys that you checked. If the guest has published others, it is refused."""


def review(tx: Transaction, vm: Instance, reading: Reading | None = None) -> None:
    """Call it whenever anything about a VM is seen. If nothing has changed, it makes no query."""
    vouched = reading.proof.host_keys if reading and reading.proof and vm.selected else None
    published = parsing.from_attributes(reading.values) if reading and vm.selected else None
    _judge(tx, vm, published, None if vouched is None else parsing.parse(vouched))


def accept(
    tx: Transaction, who: Principal, address: listing.Address, given: Acceptance
) -> views.HostKeys:
    vm = listing.find(tx, who, address)
    before = _state(vm)
    try:
        after = rules.accept(before, given.fingerprints, who.name, tx.now)
    except Refusal as refusal:
        raise Problem(409, refusal.code, refusal.detail) from None
    _store(tx, vm, before, after, who.name, given.note)
    return describe(vm)


def describe(vm: Instance) -> views.HostKeys:
    return views.host_keys(vm, _state(vm))


async def pin_due(lease: HeldLease) -> None:
    """Housekeeping pins the keys of VMs that never say that they are ready."""
    for refs in queries.chunks(await lease.runtime.read(_due), AT_ONCE):
        await lease.write(_review_stored, refs)


def _due(db: Snapshot) -> Sequence[str]:
    due = select(HostKeys.ref).where(HostKeys.due_at <= db.now)
    query = select(Instance.ref).where(Instance.ref.in_(due), Instance.gone_at.is_(None))
    return db.session.scalars(query).all()


def _review_stored(tx: Transaction, refs: Sequence[str]) -> None:
    # The attributes are parsed afresh, since the migration from format 0002 leaves that to us.
    stored = listing.attributes(tx, refs, f"{parsing.NAMESPACE}/")
    query = select(Instance).where(Instance.ref.in_(refs), Instance.gone_at.is_(None))
    for vm in tx.session.scalars(query.options(selectinload(Instance.host_keys))).all():
        _judge(tx, vm, parsing.parse(stored[vm.ref].get(parsing.NAMESPACE, {})), None)


def _judge(
    tx: Transaction, vm: Instance, published: parsing.KeySet | None, vouched: parsing.KeySet | None
) -> None:
    before = _state(vm)
    seen = rules.Evidence(
        now=tx.now,
        started_at=vm.started_at,
        ready=is_ready(vm.guest_status),
        published=before.published if published is None else published,
        proof_demanded=vm.proof_demanded,
        vouched=vouched,
    )
    _store(tx, vm, before, rules.judge(before, seen))


def _state(vm: Instance) -> rules.State:
    row = vm.host_keys
    return rules.State(**{name: getattr(row, name) for name in _FIELDS}) if row else rules.State()


def _store(
    tx: Transaction,
    vm: Instance,
    before: rules.State,
    after: rules.State,
    actor: str | None = None,
    note: str | None = None,
) -> None:
    if after == before:
        return
    row = vm.host_keys or HostKeys()
    for name in _FIELDS:
        setattr(row, name, getattr(after, name))
    vm.host_keys = None if after == rules.State() else row

    newly_pinned = (after.pinned_at, after.keys) != (before.pinned_at, before.keys)
    withdrawn = before.changed_at and not after.changed_at
    if after.pinned_at and not after.withheld and (newly_pinned or withdrawn):
        _announce(tx, EventType.HOST_KEYS_PINNED, vm, replace(after, changed_at=None), actor, note)
    if after.changed_at and (not before.changed_at or after.published != before.published):
        _announce(tx, EventType.HOST_KEYS_CHANGED, vm, after, None, None)


def _announce(
    tx: Transaction,
    kind: EventType,
    vm: Instance,
    state: rules.State,
    actor: str | None,
    note: str | None,
) -> None:
    data = views.host_keys(vm, state)
    tx.emit(kind, data, vm.ref, actor, note)
    fingerprints = list((data["changed"] or data)["fingerprints"].values())
    tx.log(kind, vm=vm.ref, fingerprints=fingerprints, actor=actor, note=note)
