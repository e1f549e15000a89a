"""Decides which host keys to serve for a VM. It does no I/O, and is told the time."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from broker.keys.reasons import Refusal
from broker.ssh.parsing import KeySet, fingerprints

# Until then, cloud-init may still replace the keys that Google's agent made.
PIN_AFTER = timedelta(minutes=5)


@dataclass(frozen=True, slots=True)
class State:
    # The trusted keys. Until they are pinned, they follow what the guest publishes.
    keys: KeySet = field(default_factory=dict)
    # What the guest's attributes hold now. Any process on the VM can write those.
    published: KeySet = field(default_factory=dict)
    # When unpinned keys are to be pinned, if the VM is not ready before.
    due_at: datetime | None = None
    pinned_at: datetime | None = None
    pinned_by: str | None = None
    # Root vouched for `keys`.
    proven: bool = False
    # Proof is demanded and has not come, so nothing is served.
    withheld: bool = False
    # Set while `published` differs from the pinned keys, and awaits an operator.
    changed_at: datetime | None = None


@dataclass(frozen=True, slots=True)
class Evidence:
    now: datetime
    started_at: datetime
    ready: bool
    published: KeySet
    proof_demanded: bool
    # The set that root has just been seen to vouch for. Without one, an earlier proof stands.
    vouched: KeySet | None = None


def judge(before: State, seen: Evidence) -> State:
    after = _by_proof(before, seen) if seen.proof_demanded else _by_attributes(before, seen)
    return replace(after, published=seen.published)


def accept(before: State, named: Collection[str], operator: str, now: datetime) -> State:
    """Pin the changed keys. The operator names every new one, so that none slips in unseen."""
    if before.changed_at is None:
        raise Refusal("not_changed", "The VM has no changed host keys to accept.")
    offered = set(fingerprints(before.published).values())
    new = offered - set(fingerprints(before.keys).values())
    if not new <= set(named) <= offered:
        listed = ", ".join(sorted(new or offered))
        detail = f"Those are not the host keys that await acceptance. The VM publishes {listed}."
        raise Refusal("other_host_keys", detail)
    return State(before.published, before.published, pinned_at=now, pinned_by=operator)


def _by_proof(before: State, seen: Evidence) -> State:
    if seen.vouched is not None and not (before.proven and before.keys == seen.vouched):
        return State(seen.vouched, pinned_at=seen.now, proven=True)
    if before.pinned_at is None:
        return State(withheld=bool(seen.published))
    # An unproven pin is kept, so that lifting the demand doesn't trust whatever is published then.
    return replace(before, withheld=not before.proven, changed_at=None)


def _by_attributes(before: State, seen: Evidence) -> State:
    if before.pinned_at is None:
        # Keys that were due are pinned first, however late the broker gets to them.
        overdue = before.keys and before.due_at is not None and before.due_at <= seen.now
        keys = before.keys if overdue else seen.published
        due_at = before.due_at if before.keys and before.due_at else seen.started_at + PIN_AFTER
        if not keys:
            return State()
        if not seen.ready and seen.now < due_at:
            return State(keys, due_at=due_at)
        before = State(keys, pinned_at=seen.now)

    if not seen.published or seen.published == before.keys:
        changed_at = None
    elif seen.published == before.published and before.changed_at:
        changed_at = before.changed_at
    else:
        changed_at = seen.now
    return replace(before, withheld=False, changed_at=changed_at)
