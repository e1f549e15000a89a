"""Counts, by source, the running VMs whose minions are in trouble."""

from collections import Counter

from sqlalchemy import ColumnElement, func, select

from broker.instances.advice import BOOT_TAKES
from broker.model import RUNNING, Principal, Stage
from broker.runtime import queries
from broker.store.tables import Instance
from broker.store.transaction import Snapshot


def not_joined(db: Snapshot, who: Principal) -> Counter[str]:
    # In a fleet that keeps growing, some VM is always about to join.
    overdue = Instance.started_at < db.now - BOOT_TAKES
    return _running(db, who, overdue & (Instance.stage == Stage.NOT_JOINED))


def failed_highstates(db: Snapshot, who: Principal) -> Counter[str]:
    return _running(db, who, Instance.highstate_failed.is_(True))


def _running(db: Snapshot, who: Principal, condition: ColumnElement[bool]) -> Counter[str]:
    query = (
        select(Instance.source, func.count())
        .where(condition, Instance.status == RUNNING, Instance.gone_at.is_(None))
        .where(queries.seen_by(who, Instance.project))
        .group_by(Instance.source)
    )
    return Counter(dict(db.session.execute(query).all()))
