"""Counts for monitoring. They come from the database, so every replica gives the same."""

from collections import Counter, defaultdict
from datetime import timedelta

import orjson
from sqlalchemy import Text, cast, func, select

from broker.keys.reasons import Reason
from broker.model import KeyState, Stage
from broker.store.tables import Instance, Key
from broker.store.transaction import Snapshot

RECENT = timedelta(hours=1)
# Enough for a steady percentile, and little enough to load at each scrape.
SAMPLE = 2000


def instances_by_stage(db: Snapshot) -> Counter[tuple[str, Stage]]:
    query = (
        select(Instance.source, Instance.stage, func.count())
        .where(Instance.gone_at.is_(None))
        .group_by(Instance.source, Instance.stage)
    )
    return Counter({(source, stage): count for source, stage, count in db.session.execute(query)})


def held_keys(db: Snapshot) -> tuple[Counter[str], Counter[tuple[str, Reason]]]:
    """By source, and by source and reason. A key can have several reasons."""
    reasons = cast(Key.reasons, Text)
    gone = select(Instance.ref).where(Instance.gone_at.is_not(None))
    query = (
        select(Key.source, reasons, func.count())
        .where(Key.state == KeyState.HELD, Key.ref.not_in(gone))
        .group_by(Key.source, reasons)
    )
    by_source: Counter[str] = Counter()
    by_reason: Counter[tuple[str, Reason]] = Counter()
    for source, listed, count in db.session.execute(query):
        by_source[source] += count
        by_reason.update({(source, Reason(name)): count for name in orjson.loads(listed)})
    return by_source, by_reason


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
