"""What a wait can be for. To add a target, add it to `NAMED`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from sqlalchemy import select

from broker.errors import Problem
from broker.instances import listing, staleness, views
from broker.model import Flag, KeyState
from broker.runtime import queries
from broker.ssh import hosts
from broker.store.tables import Key
from broker.store.transaction import Snapshot
from broker.waits.members import Member

MAX_ANSWER_MIB = 64

_APPROVED_KEYS = select(Key.ref, Key.public_key).where(Key.state == KeyState.APPROVED)

Value = str | dict[str, str]
# Gives the value of each VM that has it, by ref.
Values = Callable[[Snapshot, Sequence[Member]], Mapping[str, Value]]


class Target(NamedTuple):
    values: Values
    # Completes "It is RUNNING, and ..." for a VM that lacks it.
    missing: str
    # Whether only a VM with an approved key can have it.
    needs_key: bool = False
    # Whether it says that the VM works, so that a stopped one doesn't count in a fleet.
    means_working: bool = False


def _approved_keys(db: Snapshot, vms: Sequence[Member]) -> dict[str, str]:
    return dict(queries.rows_for(db, _APPROVED_KEYS, Key.ref, [vm.ref for vm in vms]))


def _converged(db: Snapshot, vms: Sequence[Member]) -> dict[str, str]:
    """A minion whose key has been revoked since is cut off, however well it once did."""
    succeeded = [vm for vm in vms if vm.highstate_succeeded_at]
    return dict.fromkeys(_approved_keys(db, succeeded), "succeeded")


def _word_if(word: str, holds: Callable[[Member], object]) -> Values:
    return lambda _, vms: {vm.ref: word for vm in vms if holds(vm)}


NAMED = {
    "key": Target(_approved_keys, "has not published a key", needs_key=True),
    "joined": Target(
        _word_if("joined", lambda vm: vm.joined_at),
        "has not published a key",
        needs_key=True,
        means_working=True,
    ),
    "ready": Target(
        _word_if("ready", lambda vm: vm.ready and vm.selected),
        "has not published bootstrap/status as ready",
        means_working=True,
    ),
    "highstate": Target(_converged, "has not published a key", needs_key=True, means_working=True),
    "host_keys": Target(
        lambda db, vms: hosts.served(db, [vm.ref for vm in vms if vm.selected]),
        "has published no usable SSH host key, or root has not vouched for it",
    ),
}


def attribute(path: str, equals: str | None) -> Target:
    """One attribute, as NAMESPACE/KEY, or all of one namespace, as NAMESPACE/."""
    wanted = "" if equals is None else " with the value asked for"
    return Target(partial(_attributes, path, equals), f"has not published {path}{wanted}")


def _attributes(
    path: str, equals: str | None, db: Snapshot, vms: Sequence[Member]
) -> dict[str, Value]:
    namespace, _, key = path.partition("/")
    # Only part of an oversized VM's namespace can be stored.
    whole = [vm for vm in vms if key or Flag.OVERSIZED not in vm.read_flags]
    refs = [vm.ref for vm in whole if not staleness.cause(vm, db.now)]
    published = attributes_of(db, refs, path)
    values: dict[str, Value] = {
        ref: found[namespace][key] if key else found[namespace]
        for ref, found in published.items()
        if found
    }
    return {ref: value for ref, value in values.items() if equals in (None, value)}


def attributes_of(
    db: Snapshot, refs: Sequence[str], path: str = ""
) -> dict[str, views.GuestAttributes]:
    """An answer is built whole, and guests choose how large their attributes are."""
    if len(refs) > 1 and sum(listing.sizes(db, refs, path).values()) > MAX_ANSWER_MIB * 2**20:
        detail = (
            f"These VMs' attributes are over {MAX_ANSWER_MIB} MiB. Wait for one small attribute, "
            "without `include=attributes`, and get the rest from /v1/instances."
        )
        raise Problem(422, "answer_too_large", detail)
    return listing.attributes(db, refs, path)
