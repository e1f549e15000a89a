"""The fleet at a glance: how many VMs stand where, and which of them need an operator."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from itertools import accumulate, takewhile

from broker.dashboard.queries.counts import APPROVAL_BANDS, Census, Entry, Urgency
from broker.keys.reasons import Reason
from broker.model import Flag, Principal, Stage

# Far longer than a VM takes to boot and publish.
KEY_OVERDUE_AFTER = timedelta(minutes=10)


@dataclass(slots=True)
class Group:
    source: str
    name: str
    size: int = 0
    stages: dict[Stage, int] = field(default_factory=lambda: defaultdict(int))
    templates: dict[str | None, int] = field(default_factory=lambda: defaultdict(int))

    @property
    def ready(self) -> int:
        return self.stages.get(Stage.READY, 0)


class Overview:
    def __init__(self, census: Census, who: Principal, now: datetime) -> None:
        self.stages: Counter[Stage] = Counter()
        self.flags: Counter[Flag] = Counter()
        self.reasons: Counter[Reason] = Counter()
        self.approval_bands = [0] * (len(APPROVAL_BANDS) + 1)
        self._counts = census.counts(who)
        for kind, count in self._counts.items():
            self.stages[kind.stage] += count
            for flag in kind.flags:
                self.flags[flag] += count
            for reason in kind.held_for:
                self.reasons[reason] += count
            if kind.approval_band is not None:
                self.approval_bands[kind.approval_band] += count
        self.total = self.stages.total()

        # By stage, and by flag.
        self.pressing: dict[str, list[Entry]] = defaultdict(list)
        self.overdue: list[Entry] = []
        for entry in _pressing(census, who):
            for trait in (entry.kind.stage, *entry.kind.flags):
                self.pressing[trait].append(entry)
            if entry.urgency is Urgency.KEYLESS and now - entry.status_since > KEY_OVERDUE_AFTER:
                self.overdue.append(entry)

    @cached_property
    def groups(self) -> list[Group]:
        groups: dict[tuple[str, str], Group] = {}
        for kind, count in self._counts.items():
            if kind.group:
                named = kind.source, kind.group
                group = groups[named] = groups.get(named) or Group(*named)
                group.size += count
                group.stages[kind.stage] += count
                group.templates[kind.template] += count
        return sorted(groups.values(), key=_unfinished_first)

    @property
    def median_band(self) -> int | None:
        so_far = list(accumulate(self.approval_bands))
        return bisect_left(so_far, so_far[-1] / 2) if so_far[-1] else None


def held_keys(census: Census, who: Principal) -> int:
    return sum(kind.held_keys * count for kind, count in census.counts(who).items())


def _pressing(census: Census, who: Principal) -> Iterator[Entry]:
    first = takewhile(lambda entry: entry.urgency <= Urgency.KEYLESS, census.entries)
    return (entry for entry in first if who.sees(entry.kind.project))


def _unfinished_first(group: Group) -> tuple[bool, str, str]:
    return group.ready == group.size, group.name, group.source
