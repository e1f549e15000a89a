"""Finds VMs by whatever an operator has to hand: a name, a label, a minion id, a fingerprint."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from pydantic import Field
from sqlalchemy import select
from sqlalchemy.orm import selectinload

from broker.dashboard.queries.counts import Census, Entry, Kind
from broker.dashboard.queries.index import Index
from broker.keys.reasons import Reason
from broker.model import Flag, Principal, Stage
from broker.runtime import queries
from broker.store.tables import Instance
from broker.store.transaction import Snapshot

PAGE_SIZE = 50

# Shorter terms, such as "db", would match most fingerprints by chance.
_SERIAL = re.compile(r"[0-9]{8,}|[0-9a-f]{2}(:[0-9a-f]{0,2})+")


class Search(queries.Request):
    q: str = Field("", max_length=500)
    """Words that must all match. `key=value` and `key=*` match whole labels."""
    stage: Stage | None = None
    source: queries.Text | None = None
    group: queries.Name | None = None
    flag: Flag | None = None
    held: bool = False
    reason: Reason | None = None
    page: int = Field(1, ge=1, le=1_000_000)

    def admits(self, kind: Kind) -> bool:
        return (
            self.stage in (None, kind.stage)
            and self.source in (None, kind.source)
            and self.group in (None, kind.group)
            and (self.flag is None or self.flag in kind.flags)
            and (self.reason is None or self.reason in kind.held_for)
            and (not self.held or kind.held_keys > 0)
        )


class Found(NamedTuple):
    refs: list[str]
    total: int
    page: int
    # How many come before this page.
    skipped: int


def find(census: Census, who: Principal, wanted: Search) -> Found:
    kinds = {kind: count for kind, count in census.counts(who).items() if wanted.admits(kind)}
    entries: Iterable[Entry] = census.entries
    if terms := wanted.q.lower().split():
        for term in terms:
            entries = _matching(entries, term)
        entries = [entry for entry in entries if entry.kind in kinds]
        total = len(entries)
    else:
        entries, total = (entry for entry in entries if entry.kind in kinds), sum(kinds.values())
    # The last page stands in for one that has emptied since.
    page = max(1, min(wanted.page, -(-total // PAGE_SIZE)))
    skipped = (page - 1) * PAGE_SIZE
    shown = islice(entries, skipped, min(skipped + PAGE_SIZE, total))
    return Found([entry.ref for entry in shown], total, page, skipped)


def load(db: Snapshot, refs: Sequence[str]) -> list[Instance]:
    """With their keys, in the order given."""
    query = select(Instance).where(Instance.ref.in_(refs)).options(selectinload(Instance.keys))
    found = {vm.ref: vm for vm in db.session.scalars(query)}
    return [found[ref] for ref in refs if ref in found]


def _matching(entries: Iterable[Entry], term: str) -> list[Entry]:
    if _SERIAL.fullmatch(term):
        return [entry for entry in entries if term in entry.serials or term in entry.words]
    if "=" in term:
        term = f" {term.removesuffix('*')}" if term.endswith(("=", "=*")) else f" {term} "
    if isinstance(entries, Index):
        return entries.containing(term)
    return [entry for entry in entries if term in entry.words]
