"""Takes over a fleet that already works, by approving the keys that its master has accepted."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated, TypedDict

from pydantic import Field
from sqlalchemy import select

from broker import pem
from broker.instances.listing import InstanceFilter
from broker.instances.rereading import try_to_read
from broker.instances.views import Identity, identity
from broker.keys import trust
from broker.keys.actions import MAX_KEYS, Run
from broker.keys.decisions import AT_ONCE
from broker.keys.reasons import WAIVED_BY_DEFAULT, Refusal
from broker.model import Action, Principal, instance_ref
from broker.runtime import queries
from broker.runtime.runtime import Runtime
from broker.store.tables import Instance, Key
from broker.store.transaction import Snapshot, Transaction


class AcceptedKey(queries.Request):
    minion_id: queries.MinionId
    public_key: str = Field(max_length=pem.MAX_LENGTH)


class Adoption(queries.Noted):
    keys: list[AcceptedKey] = Field(max_length=MAX_KEYS)
    keep_ids: bool = False
    """Also adopt a key that matches under another id, keeping the master's id."""
    confirm: bool = False
    """Without it, nothing changes."""


class Comparison(TypedDict):
    minion_id: Annotated[str, Field(description="The master's.")]
    fingerprint: str
    outcome: trust.Finding
    detail: str
    project: str | None
    zone: str | None
    name: str | None
    instance_id: str | None


class VmAddress(queries.Request):
    project: queries.Project
    zone: queries.Name
    instance_id: queries.InstanceId


class Reads(queries.Request):
    vms: list[VmAddress] = Field(max_length=50)


class Unread(Identity):
    detail: str


async def read_now(runtime: Runtime, who: Principal, reads: Reads) -> list[Unread]:
    """An old VM is read only now and then, so its newly published key may not be known yet."""
    seen = [vm for vm in reads.vms if who.sees(vm.project)]
    refs = {instance_ref(vm.project, vm.zone, vm.instance_id) for vm in seen}
    return [{**identity(vm), "detail": why} for vm, why in await try_to_read(runtime, refs)]


async def adopt(runtime: Runtime, who: Principal, adoption: Adoption) -> list[Comparison]:
    """Without `confirm`, the same rules run on a snapshot, so the answer shows any refusal."""
    if adoption.keep_ids and adoption.confirm:
        trust.check_keeping_ids(who)
    run = Run(who, Action.APPROVE, WAIVED_BY_DEFAULT, adoption.note)
    keep_ids = adoption.keep_ids and who.projects is None

    def adopt_each(db: Snapshot, keys: Sequence[AcceptedKey]) -> list[Comparison]:
        run.begin(db)
        return [each for some in queries.chunks(keys) for each in _adopt(run, who, some, keep_ids)]

    if not adoption.confirm:
        return await runtime.read(adopt_each, adoption.keys)
    comparisons = []
    for some in queries.chunks(adoption.keys, AT_ONCE):
        comparisons += await runtime.write(adopt_each, some)
    await run.decisions.review_affected_in_steps(runtime)
    return comparisons


def _adopt(
    run: Run, who: Principal, keys: Sequence[AcceptedKey], keep_ids: bool
) -> Iterator[Comparison]:
    decisions, db = run.decisions, run.decisions.db
    existing = InstanceFilter().narrow(select(Instance.ref), who)
    with_these_ids = existing.where(Instance.minion_id.in_([key.minion_id for key in keys]))
    named = defaultdict(list)
    for each in decisions.load(db.session.scalars(with_these_ids).all()).values():
        named[each.minion_id].append(each)

    for accepted in keys:
        key, minion_id = pem.parse(accepted.public_key), accepted.minion_id
        candidates = named[minion_id]
        if not candidates:  # two are enough to show that the key is shared
            publishers = existing.join(Instance.keys).where(Key.digest == (key.digest or ""))
            refs = db.session.scalars(publishers.distinct().limit(2)).all()
            candidates = list(decisions.load(refs).values())
        vm = max(candidates, key=lambda vm: key.fingerprint in vm.keys, default=None)
        case = decisions.case(vm) if vm else None
        outcome, detail = trust.check_adoption(case, minion_id, key, shared=len(candidates) > 1)
        if vm and (outcome == "matches" or (keep_ids and outcome == "other_id")):
            try:
                run.act(vm, decisions.case(vm, minion_id=minion_id), key.fingerprint)
                if isinstance(db, Transaction):
                    outcome, detail = "adopted", "Approved."
            except Refusal as refusal:
                outcome, detail = "refused", refusal.detail
        yield {
            "minion_id": minion_id,
            "fingerprint": key.fingerprint,
            "outcome": outcome,
            "detail": detail,
            "project": vm.project if vm else None,
            "zone": vm.zone if vm else None,
            "name": vm.name if vm else None,
            "instance_id": vm.instance_id if vm else None,
        }
