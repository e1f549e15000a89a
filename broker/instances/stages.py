"""The chain of links from "selected by a source" to "ready". The first broken one is the stage."""

from collections.abc import Iterator
from typing import Literal, cast

from sqlalchemy import select

from broker.model import KeyState, Stage, has_failed, is_ready
from broker.store.tables import Instance, Key, Master
from broker.store.transaction import Snapshot, Transaction

LinkName = Literal[
    "selected", "attributes_enabled", "key_published", "approved", "installed", "joined", "ready"
]

_REPORTED = "the sources that masters report for"
_STAGES: dict[LinkName, Stage] = {
    "selected": Stage.NOT_SELECTED,
    "attributes_enabled": Stage.ATTRIBUTES_DISABLED,
    "key_published": Stage.NO_KEY,
    "approved": Stage.NOT_APPROVED,
    "installed": Stage.NOT_INSTALLED,
    "joined": Stage.NOT_JOINED,
    "ready": Stage.NOT_READY,
}


def restage(tx: Transaction, vm: Instance) -> None:
    """Work out the columns that follow from a VM's facts, its keys and the masters' reports."""
    approved = approved_key(vm)
    stage = next((_STAGES[name] for name, holds in links(tx, vm) if not holds), Stage.READY)
    failed = has_failed(vm.guest_status) and stage is not Stage.NOT_SELECTED
    vm.stage = Stage.FAILED if failed else stage
    vm.joined_at = approved.joined_at if approved else None
    vm.ready = is_ready(vm.guest_status) and (
        not _needs_salt(tx, vm) or (approved is not None and not _must_still_join(tx, approved))
    )
    approvals = [key.approved_at for key in vm.keys.values() if key.approved_at]
    vm.seconds_to_approval = (min(approvals) - vm.created_at).total_seconds() if approvals else None


def links(db: Snapshot, vm: Instance) -> Iterator[tuple[LinkName, bool]]:
    """Each link that this VM needs, and whether it holds."""
    yield "selected", vm.selected and db.settings.source(vm.source) is not None
    yield "attributes_enabled", vm.attributes_enabled is not False
    if _needs_salt(db, vm):
        key = approved_key(vm)
        yield "key_published", bool(vm.keys)
        yield "approved", key is not None
        yield "installed", key is not None and key.installed
        yield "joined", key is not None and bool(key.joined_at or key.join_excused)
    yield "ready", is_ready(vm.guest_status)


def approved_key(vm: Instance) -> Key | None:
    return next((key for key in vm.keys.values() if key.state is KeyState.APPROVED), None)


def _needs_salt(db: Snapshot, vm: Instance) -> bool:
    """A VM that is no minion may still publish a key, until its script has finished."""
    source = db.settings.source(vm.source)
    takes_keys = source is None or bool(source.key_attribute)
    return takes_keys and (vm.is_minion or not is_ready(vm.guest_status))


def _must_still_join(db: Snapshot, key: Key) -> bool:
    if key.joined_at or key.join_excused:
        return False
    return key.installed or key.source in _sources_with_a_master(db)


def _sources_with_a_master(db: Snapshot) -> set[str]:
    """Fetched once in a transaction. One that changes a master restages no VM."""
    if _REPORTED not in db.session.info:
        db.session.info[_REPORTED] = set().union(*db.session.scalars(select(Master.sources)))
    return cast(set[str], db.session.info[_REPORTED])
