"""The event `instance.updated`, which says what has changed."""

from collections.abc import Mapping

from broker.events.types import EventType
from broker.instances import views
from broker.store.tables import Instance
from broker.store.transaction import Transaction


def announce(
    tx: Transaction, vm: Instance, before: Mapping[str, object], actor: str | None = None
) -> None:
    """`before` is the VM's earlier `views.description`. If nothing differs, there is no event."""
    now = views.description(vm)
    changed = {
        field: {"from": before[field], "to": value}
        for field, value in now.items()
        if value != before[field]
    }
    if changed:
        tx.emit(EventType.INSTANCE_UPDATED, {**now, "changed": changed}, vm.ref, actor)
