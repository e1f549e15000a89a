"""Carries out operators' acts on keys."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Annotated, Any

from pydantic import Field
from sqlalchemy import select
from typing_extensions import TypedDict

from broker import trust
from broker.errors import Problem
from broker.fleet import decisions, instances, queries, views
from broker.fleet.hub import Fleet
from broker.model import Act, EventType, Principal, Reason
from broker.store.tables import Ban, Instance, Key
from broker.store.transaction import Transaction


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


def act(
    tx: Transaction,
    who: Principal,
    address: instances.Address,
    what: Act,
    fingerprint: str,
    waive: Collection[Reason] = tuple(Reason),
) -> views.Key:
    """Raises a 409, having changed nothing, if the rules refuse."""
    vm = instances.find(tx, who, address, or_gone=True)
    key = vm.keys.get(fingerprint)
    if key is None:
        raise trust.no_such_key()
    ban = tx.session.get(Ban, key.digest or "")
    named: dict[str, Any] = {"fingerprint": fingerprint, "actor": who.name}
    match what:
        case Act.APPROVE:
            decisions.decide(tx, vm, partial(trust.approve, **named, waive=waive))
        case Act.REJECT:
            decisions.decide(tx, vm, partial(trust.reject, **named))
        case Act.BAN:
            decisions.decide(tx, vm, partial(_ban, tx, who, vm, ban, fingerprint))
        case Act.UNBAN:
            decisions.decide(tx, vm, partial(_unban, tx, who, ban, fingerprint))
    if (what is Act.BAN and ban is None) or what is Act.UNBAN:
        kind = EventType.KEY_BANNED if what is Act.BAN else EventType.KEY_UNBANNED
        tx.emit(kind, {**views.key(vm, key), "decided_by": who.name}, vm.ref, who.name)
        decisions.review_holders(tx, Key.digest == key.digest)
    return views.key(vm, key)


async def act_on_many(
    fleet: Fleet, who: Principal, what: Act, keys: Sequence[KeyAddress], waive: Collection[Reason]
) -> list[Outcome]:
    """Skips each key that the rules refuse, or that is held for a reason which is not waived."""
    outcomes = []
    for some in queries.chunks(keys, decisions.AT_ONCE):
        outcomes += await fleet.write(_act_on_each, who, what, some, waive)
    return outcomes


def _act_on_each(
    tx: Transaction,
    who: Principal,
    what: Act,
    keys: Sequence[KeyAddress],
    waive: Collection[Reason],
) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for key in keys:
        address = instances.Address(key.project, key.zone, key.instance_id)
        refusal = None
        try:
            act(tx, who, address, what, key.fingerprint, waive)
        except Problem as problem:
            refusal = problem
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


def _ban(
    tx: Transaction,
    who: Principal,
    vm: Instance,
    ban: Ban | None,
    fingerprint: str,
    case: trust.Case,
) -> tuple[trust.Key, ...]:
    keys, key = trust.ban(case, fingerprint, who.name), trust.find(case, fingerprint)
    unseen = select(Key.ref).join(Instance).where(~queries.seen_by(who, Instance.project))
    if not key.approved_at and tx.session.scalar(unseen.where(Key.digest == key.digest)):
        detail = "The ban would reach beyond this token's projects. Reject the key instead."
        raise Problem(409, "ban_too_wide", detail)
    if ban is None:
        tx.session.add(
            Ban(digest=key.digest, project=vm.project, banned_at=tx.now, banned_by=who.name)
        )
    return keys


def _unban(
    tx: Transaction, who: Principal, ban: Ban | None, fingerprint: str, case: trust.Case
) -> tuple[trust.Key, ...]:
    keys = trust.unban(case, fingerprint)
    # Else publishing a copy of the key would be enough to lift another project's ban.
    if ban and not who.sees(ban.project):
        raise Problem(409, "banned_elsewhere", "The ban was made outside this token's projects.")
    tx.session.delete(ban)
    return keys
