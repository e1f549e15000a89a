"""Takes over a fleet that already works, by approving the keys that its master has accepted."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

from pydantic import Field
from sqlalchemy import select
from typing_extensions import TypedDict

from broker import pem
from broker.events.types import EventType
from broker.instances import views
from broker.instances.listing import InstanceFilter
from broker.keys import actions, decisions, trust
from broker.keys.reasons import Refusal
from broker.model import Action, Principal
from broker.runtime import queries
from broker.runtime.runtime import Runtime
from broker.store.tables import Instance, Key
from broker.store.transaction import Snapshot, Transaction


class AcceptedKey(queries.Request):
    minion_id: queries.MinionId
    public_key: str = Field(max_length=pem.MAX_LENGTH)


class Comparison(TypedDict):
    minion_id: Annotated[str, Field(description="The master's.")]
    fingerprint: str
    outcome: trust.Finding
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
    if keep_ids:
        trust.check_keeping_ids(who.projects)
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
            except Refusal as refusal:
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
    case = decisions.case(db, vm) if vm else None
    outcome, detail = trust.check_adoption(case, accepted.minion_id, key, len(publishers))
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
