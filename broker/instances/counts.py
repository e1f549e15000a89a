"""Counts for the metrics and the dashboard. They are queried, so all replicas agree on them."""

from collections import Counter, defaultdict
from datetime import timedelta
from typing import NamedTuple

import orjson
from sqlalchemy import Text, cast, exists, func, select

from broker.keys.reasons import Reason
from broker.model import KeyState, Principal, Stage
from broker.runtime import queries
from broker.store.tables import Instance, Key
from broker.store.transaction import Snapshot

RECENT = timedelta(hours=1)
# Enough for a steady percentile, and little enough to load at each scrape.
SAMPLE = 2000


def instances_by_stage(db: Snapshot, who: Principal) -> Counter[tuple[str, Stage]]:
    """By source and stage."""
    query = (
        select(Instance.source, Instance.stage, func.count())
        .where(Instance.gone_at.is_(None), queries.seen_by(who, Instance.project))
        .group_by(Instance.source, Instance.stage)
    )
    return Counter({(source, stage): count for source, stage, count in db.session.execute(query)})


class HeldKeys(NamedTuple):
    by_source: Counter[str]
    # A key can have several reasons.
    by_source_and_reason: Counter[tuple[str, Reason]]

    def by_reason(self) -> Counter[Reason]:
        totals: Counter[Reason] = Counter()
        for (_, reason), count in self.by_source_and_reason.items():
            totals[reason] += count
        return totals


def held_keys(db: Snapshot, who: Principal) -> HeldKeys:
    """Those of VMs that still exist."""
    reasons = cast(Key.reasons, Text)
    # A subquery, since in a join SQLite would start from all the VMs, not from the few held keys.
    visible = Key.ref == Instance.ref, queries.seen_by(who, Instance.project)
    query = (
        select(Key.source, reasons, func.count())
        .where(Key.state == KeyState.HELD, exists().where(*visible, Instance.gone_at.is_(None)))
        .group_by(Key.source, reasons)
    )
    held = HeldKeys(Counter(), Counter())
    for source, listed, count in db.session.execute(query):
        held.by_source[source] += count
        for reason in orjson.loads(listed):
            held.by_source_and_reason[source, Reason(reason)] += count
    return held


def approval_seconds(db: Snapshot) -> dict[str, list[float]]:
    """From creation to the broker's own approval, for the latest keys; sorted, by source."""
    decided = select(Key.ref, Key.source, Key.approved_at, Key.decided_by)
    latest = decided.order_by(Key.revision.desc()).limit(SAMPLE).subquery()
    query = (
        select(latest.c.source, latest.c.approved_at, Instance.created_at)
        .join(Instance, Instance.ref == latest.c.ref)
        .where(latest.c.approved_at > db.now - RECENT, latest.c.decided_by.is_(None))
    )
    found = defaultdict(list)
    for source, approved_at, created_at in db.session.execute(query):
        found[source].append(max((approved_at - created_at).total_seconds(), 0))
    return {source: sorted(seconds) for source, seconds in found.items()}
