"""Every rule about which keys to trust. docs/trust.md says the same in prose.

Any process on a VM can write its attributes, and anyone who can label a VM can have it selected.
So a published key proves only which VM it came from, and these rules decide the rest.

A rule takes a `Case`, and returns the VM's keys as they should now be or raises a `Refusal`.
Nothing here does I/O or reads a clock.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any, Literal

from broker.config import Source
from broker.keys.reasons import UNWAIVABLE, Reason, Refusal, explain_reasons
from broker.model import KeyState, Revocation
from broker.pem import PublishedKey

Finding = Literal[
    "approved_already", "matches", "other_id", "differs", "no_vm", "refused", "adopted"
]


@dataclass(frozen=True, slots=True)
class Key:
    fingerprint: str
    public_key: str
    digest: str | None
    minion_id: str
    source: str
    pinned: bool
    first_seen_at: datetime
    # The VM's age when the key was first seen, less the time that the broker couldn't poll.
    age_seconds: float
    decided_at: datetime
    decided_by: str | None = None
    state: KeyState = KeyState.HELD
    reasons: tuple[Reason, ...] = ()
    approved_at: datetime | None = None
    revoked_because: Revocation | None = None
    # A master that saw a ban honours it until a record of the key says that it was lifted since.
    unbanned_at: datetime | None = None


@dataclass(frozen=True, slots=True)
class Case:
    """One VM's keys, and everything else that the rules need to judge them."""

    now: datetime
    keys: tuple[Key, ...]
    minion_id: str
    source_name: str
    # None while no source selects the VM.
    source: Source | None
    service_account: str | None
    gone: bool
    # Other VMs' keys that were ever approved, and share this minion id or one of these digests.
    precedents: Collection[Key]
    banned_digests: Collection[str]
    configured_sources: Collection[str]
    # When a ban was lifted, by digest.
    lifted_bans: Mapping[str | None, datetime] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Operator:
    """Minion ids and bans are shared by all projects, so a token's project limits matter here."""

    name: str
    # The related keys, and the digests of the bans, that belong to projects outside those limits.
    unseen_keys: Collection[Key] = ()
    unseen_bans: Collection[str] = ()


def reasons_to_hold(case: Case, key: Key) -> tuple[Reason, ...]:
    accounts = case.source.service_accounts if case.source else ()
    last_approval = _last_approval(case)
    applies = {
        Reason.INVALID_KEY: key.digest is None,
        Reason.BANNED: key.digest in case.banned_digests,
        Reason.KEY_CHANGED: not key.pinned and any(other.pinned for other in case.keys),
        Reason.SERVICE_ACCOUNT: "*" not in accounts and case.service_account not in accounts,
        Reason.TOO_LATE: case.source is not None
        and key.age_seconds > case.source.approve_within_seconds,
        Reason.ID_TAKEN: any(
            other.state is KeyState.APPROVED and other.minion_id == case.minion_id
            for other in case.precedents
        ),
        Reason.OTHER_SOURCE: last_approval is not None
        and last_approval.source != case.source_name
        and last_approval.source in case.configured_sources,
        Reason.DUPLICATE_KEY: any(
            other.digest == key.digest and not _is_inherited(case, other)
            for other in case.precedents
        ),
    }
    return tuple(reason for reason in Reason if applies[reason])


def _last_approval(case: Case) -> Key | None:
    namesakes = (key for key in (*case.precedents, *case.keys) if key.minion_id == case.minion_id)
    approvals = {key.approved_at: key for key in namesakes if key.approved_at}
    return approvals[max(approvals)] if approvals else None


def _is_inherited(case: Case, other: Key) -> bool:
    """A deleted VM's successor may have kept its disk, and with it the key."""
    return other.revoked_because is Revocation.GONE and other.minion_id == case.minion_id


# The broker's own decisions


def review(case: Case) -> tuple[Key, ...]:
    """Judge each of the VM's keys again. Every other rule ends with this."""
    return tuple(_reviewed(case, key) for key in case.keys if _is_kept(case, key))


def publish(case: Case, published: PublishedKey, age_seconds: float) -> tuple[Key, ...]:
    if any(key.fingerprint == published.fingerprint for key in case.keys):
        return review(case)
    key = Key(
        fingerprint=published.fingerprint,
        public_key=published.public_key,
        digest=published.digest,
        minion_id=case.minion_id,
        source=case.source_name,
        pinned=published.digest is not None and not any(key.pinned for key in case.keys),
        first_seen_at=after(case.now, *(key.first_seen_at for key in case.keys)),
        age_seconds=age_seconds,
        decided_at=case.now,
    )
    return _review_with(case, key)


def _is_kept(case: Case, key: Key) -> bool:
    """A guest can publish keys without end. Of the undecided, keep the pinned and the newest."""
    undecided = key.state is KeyState.HELD and not key.decided_by and not key.approved_at
    return not undecided or key.pinned or key is max(case.keys, key=lambda k: k.first_seen_at)


def _reviewed(case: Case, key: Key) -> Key:
    if case.gone and key.approved_at and key.state is not KeyState.REVOKED:
        key = _revoked(case, key, Revocation.GONE, None)
    banned = key.digest in case.banned_digests
    key = replace(key, unbanned_at=None if banned else case.lifted_bans.get(key.digest))
    if key.state is KeyState.APPROVED:
        return replace(key, source=case.source_name)
    wrongly_revoked = key.revoked_because is Revocation.GONE and key.pinned and not banned
    if case.gone or not (key.state is KeyState.HELD or wrongly_revoked):
        # Nothing is left to decide, but its record still shows whether a ban stands.
        others = tuple(reason for reason in key.reasons if reason is not Reason.BANNED)
        return replace(key, reasons=(Reason.BANNED, *others) if banned else others)
    reasons = reasons_to_hold(case, key)
    if not reasons or (wrongly_revoked and UNWAIVABLE.isdisjoint(reasons)):
        return _approved(case, key, None)
    held = replace(
        key,
        state=KeyState.HELD,
        reasons=reasons,
        minion_id=case.minion_id,
        source=case.source_name,
        revoked_because=None,
        decided_by=key.decided_by if Reason.BANNED in reasons else None,
    )
    return key if held == key else _decided(case, held, held.decided_by)


# Operators' actions. Each names a fingerprint, so it never hits a key swapped in meanwhile.


def approve(
    case: Case, fingerprint: str, by: Operator, waive: Collection[Reason] = tuple(Reason)
) -> tuple[Key, ...]:
    key = find(case, fingerprint)
    if key.state is KeyState.APPROVED:
        return case.keys
    if case.gone:
        raise Refusal("instance_gone", "The VM was deleted, so its key can't be approved.")
    reasons = reasons_to_hold(case, key)
    if standing := [reason for reason in reasons if reason in UNWAIVABLE]:
        raise Refusal(standing[0], f"This key can't be approved. {explain_reasons(standing)}")
    if standing := [reason for reason in reasons if reason not in waive]:
        raise Refusal("not_waived", f"Not waived: {', '.join(standing)}.")
    if Reason.OTHER_SOURCE in reasons and _last_approval(case) in by.unseen_keys:
        detail = "This minion id was last approved outside this token's projects."
        raise Refusal("id_elsewhere", f"{detail} Use a token that covers both.")
    # Refuse another project's key: that project could no longer ban it, and its replacement VM
    # would be held as a duplicate.
    if not key.approved_at and any(
        k.digest == key.digest and k.approved_at for k in by.unseen_keys
    ):
        detail = "This key was approved for a VM outside this token's projects."
        raise Refusal("key_elsewhere", f"{detail} Use a token that covers both.")
    unpinned = (replace(other, pinned=False) for other in case.keys if other is not key)
    replaced = (
        _revoked(case, other, Revocation.REPLACED, by.name)
        if other.state is KeyState.APPROVED
        else other
        for other in unpinned
    )
    return _review_with(case, *replaced, _approved(case, key, by.name))


def reject(case: Case, fingerprint: str, by: Operator) -> tuple[Key, ...]:
    key = find(case, fingerprint)
    if _would_revoke(key):
        return _review_with(case, _revoked(case, key, Revocation.REJECTED, by.name))
    if key.state is KeyState.HELD:
        return _review_with(case, _decided(case, key, by.name, state=KeyState.REJECTED))
    return case.keys


def ban(case: Case, fingerprint: str, by: Operator) -> tuple[Key, ...]:
    key = find(case, fingerprint)
    if key.digest is None:
        raise Refusal(Reason.INVALID_KEY, "This is no valid key, so there is nothing to ban.")
    if any(
        other is not key and other.state is KeyState.APPROVED and other.digest == key.digest
        for other in (*case.precedents, *case.keys)
    ):
        raise Refusal(
            "approved_elsewhere",
            "The same key is approved elsewhere, and a guest can copy any public key. "
            "Reject this copy, then ban the key where it is approved if you mean to.",
        )
    # The token could have approved a copy itself, so its VM must also have had the key first.
    unseen = (other for other in by.unseen_keys if other.digest == key.digest)
    if any(not key.approved_at or other.first_seen_at <= key.first_seen_at for other in unseen):
        detail = "The ban would reach beyond this token's projects. Reject the key instead."
        raise Refusal("ban_too_wide", detail)
    case = replace(case, banned_digests={*case.banned_digests, key.digest})
    if _would_revoke(key):
        return _review_with(case, _revoked(case, key, Revocation.BANNED, by.name))
    if key.state is KeyState.HELD and key.decided_by is None:
        return _review_with(case, _decided(case, key, by.name))
    return review(case)


def unban(case: Case, fingerprint: str, by: Operator, at: datetime) -> tuple[Key, ...]:
    """Lifts only the ban: a revoked key stays revoked until an operator approves it."""
    digest = find(case, fingerprint).digest
    if digest not in case.banned_digests:
        raise Refusal("not_banned", "This key is not banned.")
    if digest in by.unseen_bans:
        raise Refusal("banned_elsewhere", "The ban was made outside this token's projects.")
    banned, lifted = set(case.banned_digests) - {digest}, {**case.lifted_bans, digest: at}
    return review(replace(case, banned_digests=banned, lifted_bans=lifted))


def check_adoption(
    case: Case | None, minion_id: str, accepted: PublishedKey, publishers: int
) -> tuple[Finding, str]:
    """Whether to approve a key that a master has accepted. It never overrules an operator."""
    if accepted.digest is None:
        return "refused", explain_reasons([Reason.INVALID_KEY])
    if case is None:
        return "no_vm", "No watched VM has this id or publishes this key."
    key = next((key for key in case.keys if key.fingerprint == accepted.fingerprint), None)
    if key is None:
        return "differs", f"The VM publishes {'another key' if case.keys else 'no key yet'}."
    if key.state is KeyState.APPROVED and case.minion_id == minion_id:
        return "approved_already", "Nothing to do."
    if key.state is not KeyState.HELD:
        return "refused", f"The key is already {key.state}, as {key.minion_id}."
    if any(other.state is KeyState.APPROVED for other in case.keys):
        return "differs", "The VM has another key approved."
    if case.minion_id == minion_id:
        return "matches", f"Id and key match. Held for: {', '.join(key.reasons)}."
    if publishers > 1:
        return "refused", "Several VMs publish this key, so it doesn't show whose id this is."
    return "other_id", f"The key matches, but the broker calls this minion {case.minion_id}."


def check_keeping_ids(projects: Collection[str] | None) -> None:
    if projects is not None:
        detail = "keep_ids can give a VM any minion id, so it needs a token for all projects."
        raise Refusal("forbidden", detail)


def find(case: Case, fingerprint: str) -> Key:
    for key in case.keys:
        if key.fingerprint == fingerprint:
            return key
    detail = "The VM has no key with this fingerprint. It may have published another: look again."
    raise Refusal("no_such_key", detail)


def _would_revoke(key: Key) -> bool:
    """Whether masters have this key, or would get it back if its deleted VM proved to exist."""
    return key.approved_at is not None and key.revoked_because in (None, Revocation.GONE)


def _review_with(case: Case, *changed: Key) -> tuple[Key, ...]:
    keys = {key.fingerprint: key for key in (*case.keys, *changed)}
    return review(replace(case, keys=tuple(keys.values())))


def _approved(case: Case, key: Key, actor: str | None) -> Key:
    return _decided(
        case,
        key,
        actor,
        state=KeyState.APPROVED,
        reasons=(),
        pinned=True,
        minion_id=case.minion_id,
        source=case.source_name,
        approved_at=_next_moment(case),
        revoked_because=None,
    )


def _revoked(case: Case, key: Key, because: Revocation, actor: str | None) -> Key:
    return _decided(case, key, actor, state=KeyState.REVOKED, reasons=(), revoked_because=because)


def _decided(case: Case, key: Key, actor: str | None, **changes: Any) -> Key:
    return replace(key, decided_at=_next_moment(case), decided_by=actor, **changes)


def _next_moment(case: Case) -> datetime:
    """Masters order decisions by time, so each is later than the last even if the clock is not."""
    decided = (key.decided_at for key in (*case.keys, *case.precedents))
    return after(case.now, *decided, *case.lifted_bans.values())


def after(now: datetime, *earlier: datetime) -> datetime:
    return max([now, *(time + timedelta(microseconds=1) for time in earlier)])
