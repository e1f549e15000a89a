"""Every rule about which keys to trust. docs/trust.md says the same in prose.

Any process on a VM can write its attributes, and anyone who can label a VM can have it selected.
So a published key proves only which VM it came from. Where proof is demanded, root must also
have vouched for it. These rules decide the rest.

A rule takes a `Case`, and returns it as it should now be or raises a `Refusal`.
Nothing here does I/O or reads a clock.
"""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, Literal

from broker.keys.case import NEVER, ApprovedFacts, Ban, Case, Key, Operator
from broker.keys.facts import differences
from broker.keys.reasons import UNWAIVABLE, Reason, Refusal, explain_reasons
from broker.model import Flag, KeyState, Principal, Revocation
from broker.pem import PublishedKey

Finding = Literal[
    "approved_already", "matches", "other_id", "differs", "no_vm", "refused", "adopted"
]

# The reasons that depend on the source, which a key must pass again to move to another source.
_RULES_OF_A_SOURCE = frozenset(
    {Reason.UNPROVEN, Reason.SERVICE_ACCOUNT, Reason.TOO_LATE, Reason.PAUSED}
)
# An approved key that was revoked by mistake comes back unless one of these applies.
_BARS_A_RETURN = UNWAIVABLE | {Reason.PAUSED}


def reasons_to_hold(case: Case, key: Key) -> tuple[Reason, ...]:
    last_approval = _last_approval(case)
    # Root had the old private key anyway, so it may change the VM's key, at any age.
    may_replace = case.proof_demanded and key.proven and not _was_turned_away(case)
    replaces = may_replace and any(_gives_way(other, key) for other in case.keys)
    applies = {
        Reason.INVALID_KEY: key.digest is None,
        Reason.BANNED: _standing_ban(case, key) is not None,
        Reason.UNPROVEN: case.proof_demanded and not key.proven,
        Reason.KEY_CHANGED: not (key.pinned or may_replace)
        and any(other.pinned for other in case.keys),
        Reason.SUPERSEDED: key.superseded,
        Reason.SERVICE_ACCOUNT: not (case.selected and _account_is_listed(case)),
        Reason.TOO_LATE: case.source is not None
        and not replaces
        and key.age_seconds > case.source.approve_within_seconds,
        Reason.ID_TAKEN: any(
            other.state is KeyState.APPROVED and other.ref != case.ref for other in case.namesakes
        ),
        Reason.OTHER_SOURCE: last_approval is not None and not _has_source(case, last_approval),
        Reason.DUPLICATE_KEY: any(
            other.ref != case.ref and not _is_inherited(case, other) for other in _copies(case, key)
        ),
        Reason.PAUSED: case.paused,
    }
    return tuple(reason for reason in Reason if applies[reason])


def objections(case: Case, key: Key) -> tuple[Reason, ...]:
    """What an operator overrules by approving a key, which may be approved already."""
    if key.state is not KeyState.APPROVED:
        return reasons_to_hold(case, key)
    if case.source is None:
        return ()
    if not _has_source(case, key):
        return tuple(r for r in reasons_to_hold(case, key) if r in _RULES_OF_A_SOURCE)
    allowed = _account_is_listed(case) or key.waived_account == (case.service_account or "")
    return () if allowed else (Reason.SERVICE_ACCOUNT,)


def _gives_way(old: Key, new: Key) -> bool:
    """A key that an operator chose while the other was already known is not rotated away."""
    chosen_over_it = old.approved_by and (old.approved_at or NEVER) > new.first_seen_at
    return old.state is KeyState.APPROVED and old.id != new.id and not chosen_over_it


def _was_turned_away(case: Case) -> bool:
    """Whether an operator has rejected or banned one of the VM's keys, and approved none since."""
    approvals = (key.approved_at for key in case.keys if key.approved_by and key.approved_at)
    let_in_at = max(approvals, default=NEVER)
    # The ban may have been made on another VM, such as the one whose disk this one has.
    bans = (_standing_ban(case, key) for key in case.keys if key.pinned)
    return any(bans) or any(
        key.decided_by
        and key.decided_at > let_in_at
        and key.revoked_because is not Revocation.REPLACED
        for key in case.keys
    )


def _account_is_listed(case: Case) -> bool:
    accounts = case.source.service_accounts if case.source else ()
    return "*" in accounts or case.service_account in accounts


def _has_source(case: Case, key: Key) -> bool:
    """Whether a key is from this VM's source. Names alone won't do: they change, and are reused."""
    return key.project == case.project and key.source in (
        case.source_name,
        *case.former_source_names,
    )


def _last_approval(case: Case) -> Key | None:
    return max(case.namesakes, key=lambda key: key.approved_at or case.now, default=None)


def _copies(case: Case, key: Key) -> Iterator[Key]:
    return (other for other in case.copies.get(key.digest, ()) if other.id != key.id)


def _is_inherited(case: Case, other: Key) -> bool:
    """A deleted VM's successor may have kept its disk, and with it the key."""
    return other.revoked_because is Revocation.GONE and other.minion_id == case.minion_id


def _standing_ban(case: Case, key: Key) -> Ban | None:
    ban = case.bans.get(key.digest)
    return ban if ban and not ban.lifted_at else None


# The broker's own decisions


def review(case: Case) -> Case:
    """Judge each of the VM's keys again. Every other rule ends with this."""
    for key in sorted(case.keys, key=lambda key: key.first_seen_at, reverse=True):
        waiting = key.state is KeyState.HELD and not (key.pinned or case.gone)
        if waiting and not reasons_to_hold(case, key):
            return _approved_in_place_of_the_others(case, key, None)
    keys = tuple(_reviewed(case, key) for key in case.keys if _is_kept(case, key))
    flag = None
    for key in keys:
        if key.state is KeyState.APPROVED and objections(case, key):
            flag = Flag.UNLISTED_ACCOUNT if key.source == case.source_name else Flag.NOT_ADMITTED
    return replace(case, keys=keys, flag=flag)


def depends_on_other_vms(case: Case) -> bool:
    """Whether a decision about another VM, short of a ban, could change this one's review."""
    return any(
        key.state is KeyState.HELD or key.revoked_because is Revocation.GONE for key in case.keys
    )


def publish(
    case: Case, published: PublishedKey, age_seconds: float, *, proven: bool = False
) -> Case:
    """`proven` says that root vouched for the key. Without that, it may be anybody's."""
    counts = published.digest is not None and (proven or not case.proof_demanded)
    key = next((key for key in case.keys if key.fingerprint == published.fingerprint), None)
    key = key or Key(
        ref=case.ref,
        fingerprint=published.fingerprint,
        public_key=published.public_key,
        digest=published.digest,
        minion_id=case.minion_id,
        source=case.source_name,
        pinned=False,
        first_seen_at=_after(case.now, *(key.first_seen_at for key in case.keys)),
        age_seconds=age_seconds,
        decided_at=case.now,
    )
    if not counts:
        return _review_with(case, key)
    pinned = key.pinned or not any(other.pinned for other in case.keys)
    key = replace(key, pinned=pinned, proven=key.proven or proven, superseded=False)
    return _review_with(case, *(replace(other, superseded=True) for other in case.keys), key)


def _is_kept(case: Case, key: Key) -> bool:
    """A guest can publish keys without end, so most of the undecided ones are dropped."""
    undecided = key.state is KeyState.HELD and not key.decided_by and not key.approved_at
    newest = key is max(case.keys, key=lambda key: key.first_seen_at)
    return not undecided or key.pinned or newest or (key.proven and not key.superseded)


def _reviewed(case: Case, key: Key) -> Key:
    ban = _standing_ban(case, key)
    if case.gone and key.approved_at and key.state is not KeyState.REVOKED:
        key = _revoked(case, key, Revocation.GONE, None)
    elif ban and key.state is KeyState.APPROVED:  # a ban of many copies was cut short
        key = _revoked(case, key, Revocation.BANNED, ban.banned_by)
    last_ban = case.bans.get(key.digest)
    key = replace(key, unbanned_at=last_ban.lifted_at if last_ban else None)
    if key.state is KeyState.APPROVED:
        return _following_its_vm(case, key)
    wrongly_revoked = key.revoked_because is Revocation.GONE and key.pinned and not ban
    if case.gone or not (key.state is KeyState.HELD or wrongly_revoked):
        # Nothing is left to decide, but its record still shows whether a ban stands.
        others = tuple(reason for reason in key.reasons if reason is not Reason.BANNED)
        return replace(key, reasons=(Reason.BANNED, *others) if ban else others)
    reasons = reasons_to_hold(case, key)
    if wrongly_revoked and _BARS_A_RETURN.isdisjoint(reasons):
        as_before = {
            name: getattr(key, name) for name in ("source", "approved_by", "waived_account")
        }
        return _following_its_vm(case, replace(_approved(case, key, None), **as_before))
    if not reasons:
        return _approved(case, key, None)
    held = replace(
        key,
        state=KeyState.HELD,
        reasons=reasons,
        minion_id=case.minion_id,
        source=case.source_name,
        revoked_because=None,
        decided_by=key.decided_by if ban else None,
    )
    return key if held == key else _decided(case, held, held.decided_by)


def _following_its_vm(case: Case, key: Key) -> Key:
    """An approved key moves to its VM's source, and so to other masters, only by its rules."""
    # That source's masters have the key already, so a new name gives nobody anything.
    only_renamed = case.flag is Flag.UNLISTED_ACCOUNT and _has_source(case, key)
    if case.source is None or (objections(case, key) and not only_renamed):
        return key
    # Labels can move a VM, so its facts follow only a change of the source's name.
    if key.facts and key.facts["source"] in case.former_source_names:
        key = replace(key, facts={**key.facts, "source": case.source_name})
    waived = None if _account_is_listed(case) else key.waived_account
    return replace(key, source=case.source_name, waived_account=waived)


# Operators' actions. Each names a fingerprint, so it never hits a key swapped in meanwhile.


def approve(case: Case, fingerprint: str, by: Operator) -> Case:
    key = find(case, fingerprint)
    reasons = objections(case, key)
    has_newer_facts = case.source and differences(key.facts, _present_facts(case, None))
    if key.state is KeyState.APPROVED and not (reasons or has_newer_facts):
        return case
    if case.gone:
        raise Refusal("instance_gone", "The VM was deleted, so its key can't be approved.")
    others = [other for other in case.keys if other is not key]
    final = set(UNWAIVABLE)
    if Reason.SUPERSEDED not in by.waive or any(other.id in by.batch for other in others):
        final.add(Reason.SUPERSEDED)
    if standing := [reason for reason in reasons if reason in final]:
        raise Refusal(standing[0], f"This key can't be approved. {explain_reasons(standing)}")
    if standing := [reason for reason in reasons if reason not in by.waive]:
        raise Refusal("not_waived", f"Not waived: {', '.join(standing)}.")
    last_approval = _last_approval(case)
    if last_approval and not by.who.sees(last_approval.project):
        detail = "This minion id was last approved outside this token's projects."
        raise Refusal("id_elsewhere", f"{detail} Use a token that covers both.")
    # Refuse another project's key: that project could no longer ban it, and its replacement VM
    # would be held as a duplicate.
    if not key.approved_at and any(other.approved_at for other in by.unseen_copies):
        detail = "This key was approved for a VM outside this token's projects."
        raise Refusal("key_elsewhere", f"{detail} Use a token that covers both.")
    return _approved_in_place_of_the_others(case, key, by.who.name)


def reject(case: Case, fingerprint: str, by: Operator) -> Case:
    key = find(case, fingerprint)
    if _would_revoke(key):
        return _review_with(case, _revoked(case, key, Revocation.REJECTED, by.who.name))
    if key.state is KeyState.HELD:
        return _review_with(case, _decided(case, key, by.who.name, state=KeyState.REJECTED))
    return case


def ban(case: Case, fingerprint: str, by: Operator) -> Case:
    key = find(case, fingerprint)
    if key.digest is None:
        raise Refusal(Reason.INVALID_KEY, "This is no valid key, so there is nothing to ban.")
    standing = _standing_ban(case, key)
    if not standing and any(
        other.state is KeyState.APPROVED and other.id not in by.batch
        for other in _copies(case, key)
    ):
        raise Refusal(
            "approved_elsewhere",
            "The same key is approved elsewhere, and a guest can copy any public key. "
            "Reject this copy, or ban the key on every VM where it is approved, in one step.",
        )
    # The token could have approved a copy itself, so its VM must also have had the key first.
    if any(not key.approved_at or k.first_seen_at <= key.first_seen_at for k in by.unseen_copies):
        detail = "The ban would reach beyond this token's projects. Reject the key instead."
        raise Refusal("ban_too_wide", detail)
    made = standing or Ban(case.project, _next_moment(case), by.who.name)
    case = replace(case, bans={**case.bans, key.digest: made})
    if _would_revoke(key):
        return _review_with(case, _revoked(case, key, Revocation.BANNED, by.who.name))
    if key.state is KeyState.HELD and key.decided_by is None:
        return _review_with(case, _decided(case, key, by.who.name))
    return review(case)


def unban(case: Case, fingerprint: str, by: Operator, last_shown: datetime) -> Case:
    """Lifts only the ban: a revoked key stays revoked until an operator approves it.

    `last_shown` is the time of the last record that may have shown the ban to a master.
    """
    key = find(case, fingerprint)
    standing = _standing_ban(case, key)
    if standing is None:
        raise Refusal("not_banned", "This key is not banned.")
    if not by.who.sees(standing.project):
        raise Refusal("banned_elsewhere", "The ban was made outside this token's projects.")
    lifted = replace(standing, lifted_at=_after(case.now, last_shown))
    return review(replace(case, bans={**case.bans, key.digest: lifted}))


def check_adoption(
    case: Case | None, minion_id: str, accepted: PublishedKey, shared: bool
) -> tuple[Finding, str]:
    """Whether to approve a key that a master has accepted. It never overrules an operator."""
    if accepted.digest is None:
        return "refused", explain_reasons([Reason.INVALID_KEY])
    if case is None:
        return "no_vm", "No watched VM has this id or publishes this key."
    key = next((key for key in case.keys if key.fingerprint == accepted.fingerprint), None)
    if key is None or (key.superseded and key.state is KeyState.HELD):
        return "differs", f"The VM publishes {'another key' if case.keys else 'no key yet'}."
    if key.state is KeyState.APPROVED and case.minion_id == minion_id:
        return "approved_already", "Nothing to do."
    if key.state is not KeyState.HELD:
        return "refused", f"The key is already {key.state}, as {key.minion_id}."
    if any(other.state is KeyState.APPROVED for other in case.keys):
        return "differs", "The VM has another key approved."
    if Reason.UNPROVEN in key.reasons:  # under auto_accept, a master takes any process's key
        fix = "Run the guest script there with --publish."
        return "refused", f"{explain_reasons([Reason.UNPROVEN])} {fix}"
    if case.minion_id == minion_id:
        return "matches", f"Id and key match. Held for: {', '.join(key.reasons)}."
    if shared:
        return "refused", "Several VMs publish this key, so it doesn't show whose id this is."
    return "other_id", f"The key matches, but the broker calls this minion {case.minion_id}."


def check_keeping_ids(who: Principal) -> None:
    if who.projects is not None:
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


def _review_with(case: Case, *changed: Key) -> Case:
    keys = {key.fingerprint: key for key in (*case.keys, *changed)}
    return review(replace(case, keys=tuple(keys.values())))


def _approved_in_place_of_the_others(case: Case, key: Key, actor: str | None) -> Case:
    unpinned = (replace(other, pinned=False) for other in case.keys if other is not key)
    replaced = (
        _revoked(case, other, Revocation.REPLACED, actor)
        if other.state is KeyState.APPROVED
        else other
        for other in unpinned
    )
    return _review_with(case, *replaced, _approved(case, key, actor))


def _present_facts(case: Case, actor: str | None) -> ApprovedFacts:
    return {
        "source": case.source_name,
        "service_account": case.service_account,
        "group": case.group,
        "labels": dict(case.labels),
        "taken_at": _next_moment(case).isoformat().replace("+00:00", "Z"),
        "taken_by": actor,
    }


def _approved(case: Case, key: Key, actor: str | None) -> Key:
    # A VM may be able to relabel itself, so only an operator takes in newer facts.
    kept = None if actor else case.approved_facts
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
        approved_by=actor,
        facts=kept or _present_facts(case, actor),
        waived_account=None if _account_is_listed(case) else case.service_account or "",
        revoked_because=None,
    )


def _revoked(case: Case, key: Key, because: Revocation, actor: str | None) -> Key:
    return _decided(case, key, actor, state=KeyState.REVOKED, reasons=(), revoked_because=because)


def _decided(case: Case, key: Key, actor: str | None, **changes: Any) -> Key:
    return replace(key, decided_at=_next_moment(case), decided_by=actor, **changes)


def _next_moment(case: Case) -> datetime:
    """Masters order decisions by time, so each is later than the last even if the clock is not."""
    bans = (ban.lifted_at or ban.banned_at for ban in case.bans.values())
    return _after(case.now, case.last_decision, *(key.decided_at for key in case.keys), *bans)


def _after(now: datetime, *earlier: datetime) -> datetime:
    return max([now, *(time + timedelta(microseconds=1) for time in earlier)])
