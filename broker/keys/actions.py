"""Carries out an operator's actions: approve, reject, ban and unban."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Annotated

from pydantic import Field
from sqlalchemy import select
from typing_extensions import TypedDict

from broker.errors import Problem
from broker.events.types import EventType
from broker.instances import listing
from broker.keys import decisions, trust, views
from broker.keys.reasons import Reason, Refusal
from broker.model import Action, Principal
from broker.runtime import queries
from broker.runtime.runtime import Runtime
from broker.store.tables import Ban, Key
from broker.store.transaction import Snapshot, Transaction


class KeyAddress(queries.Request):
    project: queries.Project
    zone: queries.Name
    instance_id: queries.InstanceId
    fingerprint: queries.Fingerprint


class Outcome(TypedDict):
    project: str
    zone: str
    instance_id: str
    fingerprint: str
    done: bool
    code: Annotated[str | None, Field(description="Why it was skipped.", examples=["not_waived"])]
    detail: str | None


def carry_out(
    tx: Transaction,
    who: Principal,
    address: listing.Address,
    action: Action,
    fingerprint: str,
    waive: Collection[Reason] = tuple(Reason),
) -> views.Key:
    """Raises a `Refusal`, having changed nothing, if the rules forbid it."""
    vm = listing.find(tx, who, address, or_gone=True)
    digest = trust.find(decisions.case(tx, vm), fingerprint).digest
    key, ban = vm.keys[fingerprint], tx.session.get(Ban, digest or "")
    newly_banned = action is Action.BAN and (ban is None or ban.lifted_at is not None)

    def rule(case: trust.Case) -> tuple[trust.Key, ...]:
        keys = outcome(tx, who, action, case, fingerprint, waive)
        # Stored here, since `decide` goes on to judge other keys.
        if newly_banned:
            made = {"project": vm.project, "banned_at": tx.now, "banned_by": who.name}
            tx.session.merge(Ban(digest=key.digest, **made, lifted_at=None))
        elif ban and action is Action.UNBAN:
            ban.lifted_at = _lifting_time(tx, key.digest)
        return keys

    decisions.decide(tx, vm, rule)
    if newly_banned or action is Action.UNBAN:
        kind = EventType.KEY_BANNED if action is Action.BAN else EventType.KEY_UNBANNED
        tx.emit(kind, {**views.key(vm, key), "decided_by": who.name}, vm.ref, who.name)
        decisions.review_vms_with(tx, Key.digest == key.digest)
    return views.key(vm, key)


def outcome(
    db: Snapshot,
    who: Principal,
    action: Action,
    case: trust.Case,
    fingerprint: str,
    waive: Collection[Reason] = tuple(Reason),
) -> tuple[trust.Key, ...]:
    """The VM's keys as an action would leave them. It stores nothing."""
    by = decisions.operator(db, who, case)
    match action:
        case Action.APPROVE:
            return trust.approve(case, fingerprint, by, waive)
        case Action.REJECT:
            return trust.reject(case, fingerprint, by)
        case Action.BAN:
            return trust.ban(case, fingerprint, by)
        case Action.UNBAN:
            at = _lifting_time(db, trust.find(case, fingerprint).digest)
            return trust.unban(case, fingerprint, by, at)


def _lifting_time(db: Snapshot, digest: str | None) -> datetime:
    """Later than any record that has shown the ban to a master, whatever the clock says."""
    return trust.after(db.now, *db.session.scalars(select(Key.decided_at).filter_by(digest=digest)))


async def carry_out_many(
    runtime: Runtime,
    who: Principal,
    action: Action,
    keys: Sequence[KeyAddress],
    waive: Collection[Reason],
) -> list[Outcome]:
    """Skips each key that the rules refuse, or that is held for a reason which is not waived."""
    outcomes = []
    for some in queries.chunks(keys, decisions.AT_ONCE):
        outcomes += await runtime.write(_carry_out_each, who, action, some, waive)
    return outcomes


def _carry_out_each(
    tx: Transaction,
    who: Principal,
    action: Action,
    keys: Sequence[KeyAddress],
    waive: Collection[Reason],
) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for key in keys:
        address = listing.Address(key.project, key.zone, key.instance_id)
        refusal: Refusal | Problem | None = None
        try:
            carry_out(tx, who, address, action, key.fingerprint, waive)
        except (Refusal, Problem) as error:
            refusal = error
        outcomes.append(
            {
                "project": key.project,
                "zone": key.zone,
                "instance_id": key.instance_id,
                "fingerprint": key.fingerprint,
                "done": refusal is None,
                "code": refusal.code if refusal else None,
                "detail": refusal.detail if refusal else None,
            }
        )
    return outcomes
