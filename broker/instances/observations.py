"""Records what the pollers saw. Seeing the same again changes nothing and emits nothing."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import datetime, timedelta

from sqlalchemy import select
from sqlalchemy.orm import selectinload

from broker import pem
from broker.events.types import EventType
from broker.instances import outages, stages, updates, views
from broker.instances.facts import Facts, Reading
from broker.instances.minion_ids import MinionIds
from broker.instances.tracking import Tracked
from broker.keys import trust
from broker.keys.decisions import Decisions
from broker.model import (
    ERROR_ATTRIBUTE,
    MINION_ID_ATTRIBUTE,
    STATUS_ATTRIBUTE,
    Flag,
    KeyState,
    Stage,
)
from broker.ssh import pins
from broker.store import source_names
from broker.store.tables import Attribute, Instance, Label
from broker.store.transaction import Transaction

MAX_VALUE_IN_EVENT = 4096
MAX_GUEST_STATUS = 1000


@dataclass(frozen=True, slots=True)
class Observation:
    """What was seen of one VM. One with only a `ref` applies the present settings to the VM."""

    ref: str
    facts: Facts | None = None
    # Fetched by `instances.get`. A listing can lag, so only this revives a VM marked as gone.
    direct: bool = False
    gone: bool = False
    # When a good read began. `reading` is set if it found a change, confirmed as this VM's.
    read_at: datetime | None = None
    reading: Reading | None = None
    read_fault: str | None = None


def record(tx: Transaction, observations: Sequence[Observation]) -> list[Tracked | None]:
    """Returns each VM's new state, or None for one that is gone or was never selected."""
    query = select(Instance).where(Instance.ref.in_({seen.ref for seen in observations}))
    query = query.options(selectinload(Instance.keys), selectinload(Instance.host_keys))
    known = {vm.ref: vm for vm in tx.session.scalars(query)}
    decisions = Decisions()
    decisions.begin(tx)
    judged = (
        known[s.ref] for s in observations if s.ref in known and _needs_review(known[s.ref], s)
    )
    decisions.prepare(list(judged))
    ids = MinionIds(tx, {s.facts.name for s in observations if s.facts and s.ref not in known})
    tracked = [_record(tx, decisions, ids, known, seen) for seen in observations]
    decisions.review_affected()
    return tracked


def _record(
    tx: Transaction,
    decisions: Decisions,
    ids: MinionIds,
    known: dict[str, Instance],
    seen: Observation,
) -> Tracked | None:
    vm = known.get(seen.ref)
    if vm is None:
        if not (seen.facts and tx.settings.source_for(seen.facts.project, seen.facts.labels)):
            return None
        vm = known[seen.ref] = Instance(
            ref=seen.ref,
            source="",
            stage=Stage.NOT_SELECTED,
            read_flags=[],
            keys={},
            host_keys=None,
        )
        before = None
    elif vm.gone_at is None:
        before = views.description(vm)
    elif seen.direct:
        before, vm.gone_at = None, None
    else:
        return None

    # No query may flush a new row before it is whole.
    with tx.session.no_autoflush:
        if seen.facts:
            _apply_facts(tx, vm, seen.facts)
        _assign_source(tx, ids, vm)
        _note_read(tx, vm, seen)
        tx.session.add(vm)

    if seen.gone:
        vm.gone_at = tx.now
        tx.emit(EventType.INSTANCE_DELETED, views.description(vm), vm.ref)
    elif before:
        updates.announce(tx, vm, before)
    else:
        tx.emit(EventType.INSTANCE_DISCOVERED, views.description(vm), vm.ref)
    if seen.reading and vm.selected:
        _store_attributes(tx, vm, seen.reading)
    if not seen.gone:
        pins.review(tx, vm, seen.reading)
    _judge_keys(tx, decisions, vm, seen)
    return None if seen.gone else Tracked.of(vm, _has_pinned_key(vm))


def _has_pinned_key(vm: Instance) -> bool:
    return any(key.pinned for key in vm.keys.values())


def _apply_facts(tx: Transaction, vm: Instance, facts: Facts) -> None:
    if vm.status == "PENDING" != facts.status:  # it was queued for capacity, and couldn't publish
        never_ran = vm.started_at == vm.created_at and vm.read_at is None
        outages.add(tx, vm.source, vm.ref, vm.created_at if never_ran else vm.status_since)
    if (vm.status, vm.started_at) != (facts.status, facts.started_at):
        vm.status_since = tx.now
        if vm.read_at and vm.read_at >= tx.now:  # the clock was set back
            vm.read_at = tx.now - timedelta(milliseconds=1)
    if vm.labels != facts.labels:
        vm.label_index = [Label(key=key, value=value) for key, value in facts.labels.items()]
    for field in fields(facts):
        setattr(vm, field.name, getattr(facts, field.name))


def _assign_source(tx: Transaction, ids: MinionIds, vm: Instance) -> None:
    """A VM belongs to the first source that selects it, until an approval freezes that."""
    selecting = tx.settings.source_for(vm.project, vm.labels)
    # An approved key can be left behind in a removed source. If that comes back, so does the VM.
    names = [key.source for key in vm.keys.values() if key.state is KeyState.APPROVED]
    present = (source_names.present(tx, name) for name in (*names, vm.source) if name)
    sources = filter(None, map(tx.settings.source, filter(None, present)))
    own = next((source for source in sources if source.project == vm.project), None)
    frozen = any(key.approved_at for key in vm.keys.values())
    if selecting and not (frozen and own):
        own = selecting
    if own and not frozen:
        ids.assign(vm, own)
    if own:
        vm.source = own.name
    vm.selected = selecting is not None
    vm.proof_demanded = vm.metadata_demands_proof or bool(own and own.require_proof)
    if own is None:
        vm.source_flag = Flag.UNWATCHED
    else:
        vm.source_flag = None if own.selects(vm.labels) else Flag.LEFT_SOURCE


def _note_read(tx: Transaction, vm: Instance, seen: Observation) -> None:
    if seen.read_fault:
        vm.read_fault, vm.unreadable_since = seen.read_fault, vm.unreadable_since or tx.now
    elif seen.read_at and seen.read_at >= (vm.unreadable_since or seen.read_at):  # some come late
        if vm.unreadable_since and not _has_pinned_key(vm):
            outages.add(tx, vm.source, vm.ref, vm.unreadable_since)
        vm.read_at = min(max(seen.read_at, vm.read_at or seen.read_at), tx.now)
        vm.read_fault = vm.unreadable_since = None
    if seen.reading and vm.selected:
        vm.read_digest, vm.read_flags = seen.reading.digest, sorted(seen.reading.flags)
        if proof := seen.reading.proof:
            vm.proof_digest, vm.proof_fault = proof.digest, proof.fault


def _store_attributes(tx: Transaction, vm: Instance, reading: Reading) -> None:
    query = select(Attribute).where(Attribute.ref == vm.ref)
    stored = {row.path: row for row in tx.session.scalars(query)}
    values = {p: v for p, v in reading.values.items() if not pem.holds_private_key(v)}
    for path in sorted(stored.keys() | values.keys()):
        row, value = stored.get(path), values.get(path)
        if row and row.value == value:
            continue
        namespace, _, key = path.partition("/")
        data = {**views.identity(vm), "source": vm.source, "namespace": namespace, "key": key}
        if value is None:
            tx.session.delete(row)
            tx.emit(EventType.ATTRIBUTE_DELETED, data, vm.ref)
        else:
            row = row or Attribute(ref=vm.ref, path=path)
            row.value = value
            tx.session.add(row)
            tx.emit(EventType.ATTRIBUTE_SET, {**data, **_summary(value)}, vm.ref)
        if path == STATUS_ATTRIBUTE:
            vm.guest_status = value and value[:MAX_GUEST_STATUS]
        elif path == ERROR_ATTRIBUTE:
            vm.guest_error = value[:MAX_GUEST_STATUS] if value else None
        elif path == MINION_ID_ATTRIBUTE:
            claim = (value or "").strip()[:300]
            vm.claimed_minion_id = claim.encode("unicode_escape").decode() or None
        vm.published_at = tx.now


def _summary(value: str) -> dict[str, object]:
    raw = value.encode()
    summary = {"size": len(raw), "sha256": hashlib.sha256(raw).hexdigest()}
    return {**summary, "value": value} if len(raw) <= MAX_VALUE_IN_EVENT else summary


def _judge_keys(tx: Transaction, decisions: Decisions, vm: Instance, seen: Observation) -> None:
    if published := _published_keys(tx, vm, seen.reading):
        for key, proven in published:
            case, age = decisions.case(vm, key.digest), outages.watched_age(tx, vm)
            decisions.apply(vm, trust.publish(case, key, age, proven=proven))
    elif _needs_review(vm, seen):
        decisions.apply(vm, trust.review(decisions.case(vm)))
    else:
        stages.restage(tx, vm)  # `apply` does this itself


def _published_keys(
    tx: Transaction, vm: Instance, reading: Reading | None
) -> list[tuple[pem.PublishedKey, bool]]:
    """The keys on the serial port and in the attribute that may be new, each with `proven`."""
    source = tx.settings.source(vm.source)
    if not (reading and vm.selected and source and source.key_attribute):
        return []
    vouched_for = reading.proof.minion_key if reading.proof else None
    found = []
    for text, proven in ((vouched_for, True), (reading.values.get(source.key_attribute), False)):
        if text is not None:
            key = pem.parse(text)
            known = vm.keys.get(key.fingerprint)
            settled = known and known.pinned and not known.superseded and known.proven >= proven
            if not settled or (len(vm.keys) > 1 and not vm.proof_demanded):
                found.append((key, proven))
    return found


def _needs_review(vm: Instance, seen: Observation) -> bool:
    """Reading a VM whose only key is approved changes nothing that the rules look at."""
    only_read = (seen.read_at or seen.read_fault) and not (seen.facts or seen.gone)
    settled = only_read and vm.key_flag is None
    return any(not settled or key.state is not KeyState.APPROVED for key in vm.keys.values())
