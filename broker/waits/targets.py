"""What a wait can be for. To add a target, add it to `NAMED`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from sqlalchemy import select

from broker.instances import listing
from broker.model import KeyState, is_ready
from broker.runtime import queries
from broker.store.tables import Key
from broker.store.transaction import Snapshot
from broker.waits.members import Member

Value = str | dict[str, str]


class Target(NamedTuple):
    # The value of each VM that has it, by ref.
    values: Callable[[Snapshot, Sequence[Member]], Mapping[str, Value]]
    # Completes "It is RUNNING, and ..." for a VM that lacks it.
    missing: str
    # Whether a held key explains that a VM lacks it.
    needs_key: bool = False


def _approved_keys(db: Snapshot, vms: Sequence[Member]) -> dict[str, str]:
    approved = select(Key.ref, Key.public_key).where(Key.state == KeyState.APPROVED)
    return dict(queries.rows_for(db, approved, Key.ref, [vm.ref for vm in vms]))


def _ready(_: Snapshot, vms: Sequence[Member]) -> dict[str, str]:
    return {vm.ref: "ready" for vm in vms if is_ready(vm.guest_status)}


NAMED = {
    "key": Target(_approved_keys, "has not published a key", needs_key=True),
    "ready": Target(_ready, "has not published bootstrap/status as ready"),
}


def attribute(path: str, equals: str | None) -> Target:
    """One attribute, as NAMESPACE/KEY, or all of one namespace, as NAMESPACE/."""
    wanted = "" if equals is None else " with the value asked for"
    return Target(partial(_attributes, path, equals), f"has not published {path}{wanted}")


def _attributes(
    path: str, equals: str | None, db: Snapshot, vms: Sequence[Member]
) -> dict[str, Value]:
    namespace, _, key = path.partition("/")
    published = listing.attributes(db, [vm.ref for vm in vms], path)
    values: dict[str, Value] = {
        ref: found[namespace][key] if key else found[namespace]
        for ref, found in published.items()
        if found
    }
    return {ref: value for ref, value in values.items() if equals in (None, value)}
