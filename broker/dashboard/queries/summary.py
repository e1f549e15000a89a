"""The fleet page's charts: VMs by stage, the time to approval, and each group's progress."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from sqlalchemy import func, select

from broker.dashboard import wording
from broker.model import Principal, Stage
from broker.runtime import queries
from broker.store.tables import Instance
from broker.store.transaction import Snapshot

# The upper bounds, in seconds, of all the histogram's bars but the last.
APPROVAL_BOUNDS = (15, 30, 60, 120, 300, 900, 3600)


@dataclass
class Group:
    source: str
    name: str
    stages: Counter[str] = field(default_factory=Counter)
    templates: Counter[str | None] = field(default_factory=Counter)

    @property
    def size(self) -> int:
        return self.stages.total()

    @property
    def ready(self) -> int:
        return self.stages[Stage.READY]


class Histogram(NamedTuple):
    bounds: tuple[int, ...]
    counts: list[int]

    @property
    def median_bar(self) -> int | None:
        so_far = list(accumulate(self.counts))
        return bisect_left(so_far, so_far[-1] / 2) if so_far[-1] else None


def progress(db: Snapshot, who: Principal) -> tuple[Counter[str], list[Group]]:
    """All VMs by stage, and the managed instance groups, the unfinished ones first."""
    columns = Instance.group, Instance.source, Instance.template, Instance.stage, Instance.status
    query = (
        select(*columns, func.count())
        .where(Instance.gone_at.is_(None), queries.seen_by(who, Instance.project))
        .group_by(*columns)
    )
    totals: Counter[str] = Counter()
    found: dict[tuple[str, str], Group] = {}
    for name, source, template, stage, status, count in db.session.execute(query):
        shown = wording.shown_stage(stage, status)
        totals[shown] += count
        if name:
            group = found.setdefault((source, name), Group(source, name))
            group.stages[shown] += count
            group.templates[template] += count
    return totals, sorted(found.values(), key=lambda g: (g.ready == g.size, g.name, g.source))


def approval_times(db: Snapshot, who: Principal) -> Histogram:
    """From each VM's creation to the first approval of one of its keys."""
    took = Instance.seconds_to_approval
    below = [func.count().filter(took < bound) for bound in APPROVAL_BOUNDS]
    query = select(*below, func.count(took))
    query = query.where(Instance.gone_at.is_(None), queries.seen_by(who, Instance.project))
    so_far = (0, *db.session.execute(query).one())
    return Histogram(APPROVAL_BOUNDS, [upper - lower for lower, upper in pairwise(so_far)])
