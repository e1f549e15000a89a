"""Gives a VM its minion id: the template's, or one that a predecessor kept at its adoption."""

from collections.abc import Collection

from sqlalchemy import select

from broker.config import Source
from broker.store import source_names
from broker.store.tables import Instance, Key
from broker.store.transaction import Snapshot


class MinionIds:
    def __init__(self, db: Snapshot, new_names: Collection[str]) -> None:
        """`new_names` are those of the VMs that are not stored yet."""
        self._db = db
        trusted = select(Instance).where(
            Instance.name.in_(new_names), Instance.keys.any(Key.approved_at.is_not(None))
        )
        found = db.session.scalars(trusted.order_by(Instance.created_at)) if new_names else ()
        self._predecessors = {(vm.project, vm.zone, vm.name): vm for vm in found}

    def assign(self, vm: Instance, source: Source) -> None:
        """For a VM that has had no key approved. Call it before `vm.source` changes."""
        earlier = vm if vm.source else self._predecessors.get((vm.project, vm.zone, vm.name))
        if (
            earlier
            and earlier.id_is_kept
            and source_names.present(self._db, earlier.source) == source.name
        ):
            vm.minion_id, vm.id_is_kept = earlier.minion_id, True
        else:
            vm.minion_id = source.name_minion(vm.zone, vm.name, vm.instance_id, vm.hostname)
            vm.id_is_kept = False
