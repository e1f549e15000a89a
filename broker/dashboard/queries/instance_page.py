"""All that is known of one VM, living or deleted, from one snapshot."""

from typing import NamedTuple

from sqlalchemy import select

from broker.events import timeline
from broker.instances import listing, stages, views, why
from broker.model import Principal
from broker.ssh import pins
from broker.ssh.views import HostKeys
from broker.store.tables import Instance, Key, Minion
from broker.store.transaction import Snapshot

SAME_NAME_SHOWN = 10


class InstancePage(NamedTuple):
    vm: Instance
    view: views.Instance
    why: why.Why
    keys: list[Key]
    # The masters that it has joined with its approved key.
    minions: list[Minion]
    timeline: timeline.Timeline
    same_name: list[Instance]
    host_keys: HostKeys


def load(db: Snapshot, who: Principal, address: listing.Address) -> InstancePage:
    vm = listing.find(db, who, address, or_gone=True)
    keys = sorted(vm.keys.values(), key=lambda key: key.first_seen_at, reverse=True)
    same_name = (
        select(Instance)
        .where(Instance.project == vm.project, Instance.name == vm.name, Instance.ref != vm.ref)
        .where(Instance.zone == vm.zone)
        .order_by(Instance.created_at.desc())
        .limit(SAME_NAME_SHOWN)
    )
    approved = stages.approved_key(vm)
    joined = select(Minion).where(Minion.joined_at.is_not(None)).order_by(Minion.master)
    joined = joined.filter_by(ref=vm.ref, fingerprint=approved and approved.fingerprint)
    return InstancePage(
        vm,
        views.instance(vm, listing.attributes(db, [vm.ref])[vm.ref], db.now),
        why.explain(db, who, vm),
        keys,
        list(db.session.scalars(joined)),
        timeline.read(db, who, timeline.Window(vm=vm.ref)),
        list(db.session.scalars(same_name)),
        pins.describe(vm),
    )
