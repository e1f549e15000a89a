"""Takes over a fleet that already works: approves the keys that a master has accepted already.

It removes nothing, and overrules no operator.
"""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal

from pydantic import Field
from sqlalchemy import select
from typing_extensions import TypedDict

from broker import pem
from broker.errors import Problem
from broker.events.types import EventType
from broker.instances import views
from broker.instances.listing import InstanceFilter
from broker.keys import actions, decisions
from broker.keys.reasons import Reason, explain_reasons
from broker.model import Action, KeyState, Principal
from broker.runtime import queries
from broker.runtime.runtime import Runtime
from broker.store.tables import Instance, Key
from broker.store.transaction import Snapshot, Transaction

Finding = Literal[
    "approved_already", "matches", "other_id", "differs", "no_vm", "refused", "adopted"
]


class AcceptedKey(queries.Request):
    minion_id: queries.MinionId
    public_key: str = Field(max_length=pem.MAX_LENGTH)


class Comparison(TypedDict):
    minion_id: Annotated[str, Field(description="The master's.")]
    fingerprint: str
    outcome: Finding
    detail: str
    project: str | None
    zone: str | None
    name: str | None
    instance_id: str | None


def compare(db: Snapshot, who: Principal, keys: Sequence[AcceptedKey]) -> list[Comparison]:
    return [_compare(db, who, key)[0] for key in keys]


async def adopt(
    runtime: Runtime, who: Principal, keys: Sequence[AcceptedKey], keep_ids: bool
) -> list[Comparison]:
    if keep_ids and who.projects is not None:
        detail = "keep_ids can give a VM any minion id, so it needs a token for all projects."
        raise Problem(403, "forbidden", detail)
    comparisons = []
    for some in queries.chunks(keys, decisions.AT_ONCE):
        comparisons += await runtime.write(_adopt_each, who, some, keep_ids)
    return comparisons


def _adopt_each(
    tx: Transaction, who: Principal, keys: Sequence[AcceptedKey], keep_ids: bool
) -> list[Comparison]:
    comparisons = []
    for accepted in keys:
        found, vm = _compare(tx, who, accepted)
        if vm and (found["outcome"] == "matches" or (keep_ids and found["outcome"] == "other_id")):
            before, vm.minion_id = vm.minion_id, accepted.minion_id
            try:
                rule = partial(
                    actions.outcome, tx, who, Action.APPROVE, fingerprint=found["fingerprint"]
                )
                decisions.decide(tx, vm, rule)
                found.update({"outcome": "adopted", "detail": "Approved."})
            except Problem as refusal:
                vm.minion_id = before
                found.update({"outcome": "refused", "detail": refusal.detail})
            if vm.minion_id != before:
                tx.emit(EventType.INSTANCE_UPDATED, views.description(vm), vm.ref, who.name)
        comparisons.append(found)
    return comparisons


def _compare(
    db: Snapshot, who: Principal, accepted: AcceptedKey
) -> tuple[Comparison, Instance | None]:
    key = pem.parse(accepted.public_key)
    existing = InstanceFilter().narrow(select(Instance), who)
    named = db.session.scalars(existing.where(Instance.minion_id == accepted.minion_id)).all()
    copies = existing.join(Instance.keys).where(Key.digest == (key.digest or ""))
    publishers = db.session.scalars(copies).unique().all()

    vm = next((vm for vm in named if key.fingerprint in vm.keys), None)
    vm = vm or next(iter(named or publishers), None)
    outcome, detail = _finding(vm, accepted.minion_id, key, len(publishers))
    comparison: Comparison = {
        "minion_id": accepted.minion_id,
        "fingerprint": key.fingerprint,
        "outcome": outcome,
        "detail": detail,
        "project": vm.project if vm else None,
        "zone": vm.zone if vm else None,
        "name": vm.name if vm else None,
        "instance_id": vm.instance_id if vm else None,
    }
    return comparison, vm


def _finding(
    vm: Instance | None, minion_id: str, key: pem.PublishedKey, publishers: int
) -> tuple[Finding, str]:
    if key.digest is None:
        return "refused", explain_reasons([Reason.INVALID_KEY])
    if vm is None:
        return "no_vm", "No watched VM has this id or publishes this key."
    record = vm.keys.get(key.fingerprint)
    if record is None:
        return (
            "differs",
            "The VM publishes another key." if vm.keys else "The VM publishes no key yet.",
        )
    if record.state is KeyState.APPROVED and vm.minion_id == minion_id:
        return "approved_already", "Nothing to do."
    if record.state is not KeyState.HELD:
        return "refused", f"The key is already {record.state}, as {record.minion_id}."
    if any(other.state is KeyState.APPROVED for other in vm.keys.values()):
        return "differs", "The VM has another key approved."
    if vm.minion_id == minion_id:
        return "matches", f"Id and key match. Held for: {', '.join(record.reasons)}."
    if publishers > 1:
        return "refused", "Several VMs publish this key, so it doesn't show whose id this is."
    return "other_id", f"The key matches, but the broker calls this minion {vm.minion_id}."
