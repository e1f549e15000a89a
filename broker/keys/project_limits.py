"""Keeps a token that is limited to projects from reaching into another through an act.

Minion ids and bans are shared by all projects, and any guest can publish a copy of any key.
"""

from sqlalchemy import ColumnElement, select, true

from broker.errors import Problem
from broker.keys import trust
from broker.keys.reasons import Reason
from broker.model import Action, KeyState, Principal
from broker.runtime import queries
from broker.store.tables import Ban, Instance, Key
from broker.store.transaction import Snapshot


def require(db: Snapshot, who: Principal, action: Action, case: trust.Case, key: trust.Key) -> None:
    if who.projects is None:
        return
    if action is Action.APPROVE and _takes_an_id(db, who, case, key):
        detail = "This minion id was last approved outside this token's projects."
        raise Problem(409, "id_elsewhere", f"{detail} Use a token that covers both.")
    if action is Action.APPROVE and _takes_a_key(db, who, key):
        detail = "This key was approved for a VM outside this token's projects."
        raise Problem(409, "key_elsewhere", f"{detail} Use a token that covers both.")
    if action is Action.BAN and _may_be_a_copy(db, who, key):
        detail = "The ban would reach beyond this token's projects. Reject the key instead."
        raise Problem(409, "ban_too_wide", detail)
    if action is Action.UNBAN and not who.sees(db.session.get_one(Ban, key.digest).project):
        raise Problem(409, "banned_elsewhere", "The ban was made outside this token's projects.")


def _takes_an_id(db: Snapshot, who: Principal, case: trust.Case, key: trust.Key) -> bool:
    if key.state is KeyState.APPROVED or Reason.OTHER_SOURCE not in trust.reasons_to_hold(
        case, key
    ):
        return False
    last_approval = (
        select(Instance.project)
        .join(Key)
        .where(Key.minion_id == case.minion_id, Key.approved_at.is_not(None))
        .order_by(Key.approved_at.desc())
        .limit(1)
    )
    return not who.sees(db.session.scalars(last_approval).one())


def _takes_a_key(db: Snapshot, who: Principal, key: trust.Key) -> bool:
    """An approved copy would keep the key's owner from banning it, and hold its successor."""
    return not key.approved_at and _an_unseen_vm_has(db, who, key, Key.approved_at.is_not(None))


def _may_be_a_copy(db: Snapshot, who: Principal, key: trust.Key) -> bool:
    """An approval alone doesn't make the key this VM's: the token could have given it itself."""
    earlier = Key.first_seen_at <= key.first_seen_at
    return _an_unseen_vm_has(db, who, key, earlier if key.approved_at else true())


def _an_unseen_vm_has(
    db: Snapshot, who: Principal, key: trust.Key, condition: ColumnElement[bool]
) -> bool:
    unseen = select(Key.ref).join(Instance).where(~queries.seen_by(who, Instance.project))
    same = unseen.where(Key.digest == key.digest, condition)
    return db.session.scalar(same.limit(1)) is not None
