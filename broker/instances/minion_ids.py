"""Gives a VM its minion id: the template's, or one that a predecessor kept at its adoption."""

import re
from collections.abc import Collection

from sqlalchemy import select

from broker.config import Source
from broker.model import INSTANCE_ID_PATTERN, NAME_PATTERN
from broker.store import source_names
from broker.store.tables import Instance, Key
from broker.store.transaction import Snapshot

_PARTS = {
    "name": NAME_PATTERN,
    "instance_id": INSTANCE_ID_PATTERN,
    "zone": "[a-z]+-[a-z]+[0-9]+-[a-z0-9]+",
}


def parts(source: Source, minion_id: str) -> dict[str, str]:
    """What an id says of its VM's zone, name and instance id, if the source's template fits it."""
    return fill_in(source.name_minion("<zone>", "<name>", "<instance_id>"), minion_id)


def fill_in(form: str, text: str) -> dict[str, str]:
    pattern = re.escape(form)
    for part, shape in _PARTS.items():
        before, found, after = pattern.partition(f"<{part}>")
        if found:  # a template may use it again
            pattern = f"{before}(?P<{part}>{shape}){after.replace(found, f'(?P={part})')}"
    return match.groupdict() if (match := re.fullmatch(pattern, text)) else {}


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
