"""Says what an action would do, by running the trust rules and storing nothing."""

from collections.abc import Sequence
from typing import NamedTuple

from broker.instances import listing
from broker.keys import actions, decisions, trust
from broker.keys.actions import KeyAddress
from broker.keys.reasons import Reason, Refusal
from broker.model import Action, KeyState, Principal
from broker.store.tables import Instance
from broker.store.transaction import Snapshot


class Preview(NamedTuple):
    key: KeyAddress
    vm: Instance
    refusal: str | None = None
    # The reasons to hold the key that approving it overrules.
    waives: tuple[Reason, ...] = ()
    # The fingerprints of the keys that masters would install, and remove.
    approves: tuple[str, ...] = ()
    revokes: tuple[str, ...] = ()


def preview(
    db: Snapshot, who: Principal, action: Action, keys: Sequence[KeyAddress]
) -> list[Preview]:
    return [_preview_one(db, who, action, key) for key in keys]


def _preview_one(db: Snapshot, who: Principal, action: Action, key: KeyAddress) -> Preview:
    address = listing.Address(key.project, key.zone, key.instance_id)
    vm = listing.find(db, who, address, or_gone=True)
    case = decisions.case(db, vm)
    try:
        after = _approved(actions.outcome(db, who, action, case, key.fingerprint))
    except Refusal as refusal:
        return Preview(key, vm, refusal.detail)
    before = _approved(case.keys)
    reasons = trust.reasons_to_hold(case, trust.find(case, key.fingerprint))
    waives = reasons if action is Action.APPROVE else ()
    return Preview(key, vm, None, waives, tuple(after - before), tuple(before - after))


def _approved(keys: Sequence[trust.Key]) -> set[str]:
    return {key.fingerprint for key in keys if key.state is KeyState.APPROVED}
