"""Finds VMs by whatever an operator has at hand: a name, a label, a minion id, a fingerprint."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydantic import Field
from sqlalchemy import ColumnElement, Text, cast, false, func, or_, select
from sqlalchemy.orm import selectinload

from broker.dashboard.queries import attention
from broker.keys.reasons import Reason
from broker.model import Flag, Principal, Stage
from broker.runtime import queries
from broker.store.tables import Instance, Key, Label
from broker.store.transaction import Snapshot

PAGE_SIZE = 50

# Shorter words, such as "db", would match most fingerprints by chance.
_ID_OR_FINGERPRINT = re.compile(r"[0-9]{8,}|[0-9a-f]{2}(:[0-9a-f]{0,2})+")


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

    @property
    def filters(self) -> dict[str, object]:
        return self.model_dump(exclude_defaults=True, exclude={"page"})

    def conditions(self) -> Iterator[ColumnElement[bool]]:
        for field in ("stage", "source", "group"):
            if wanted := getattr(self, field):
                yield getattr(Instance, field) == wanted
        if self.flag:
            yield attention.has_flag(self.flag)
        if self.reason:
            yield attention.has_held_key(cast(Key.reasons, Text).contains(f'"{self.reason}"'))
        elif self.held:
            yield attention.has_held_key()
        yield from map(_matches, dict.fromkeys(self.q.lower().split()))


class Found(NamedTuple):
    # With their keys.
    vms: list[Instance]
    total: int
    page: int
    # How many come before this page.
    skipped: int


def find(db: Snapshot, who: Principal, wanted: Search) -> Found:
    """One page of the VMs that match, the most urgent first."""
    where = Instance.gone_at.is_(None), queries.seen_by(who, Instance.project), *wanted.conditions()
    ordered = select(Instance.ref).where(*where)
    ordered = ordered.order_by(attention.urgency(), Instance.name, Instance.ref)
    skipped = (wanted.page - 1) * PAGE_SIZE
    refs = db.session.scalars(ordered.offset(skipped).limit(PAGE_SIZE)).all()
    total = len(refs)
    if skipped or total == PAGE_SIZE:
        total = db.session.execute(select(func.count()).where(*where)).scalar_one()
    if skipped and not refs:  # the page has emptied since it was linked to
        last_page = max(1, math.ceil(total / PAGE_SIZE))
        return find(db, who, wanted.model_copy(update={"page": last_page}))
    return Found(load(db, refs), total, wanted.page, skipped)


def load(db: Snapshot, refs: Sequence[str]) -> list[Instance]:
    """With their keys, in the order given."""
    query = select(Instance).where(Instance.ref.in_(refs)).options(selectinload(Instance.keys))
    found = {vm.ref: vm for vm in db.session.scalars(query)}
    return [found[ref] for ref in refs if ref in found]


def _matches(word: str) -> ColumnElement[bool]:
    """The VMs that one lower-case word of a search finds."""
    if not word.isprintable():  # SQLite would end the pattern at a NUL
        return false()
    if "=" in word:
        key, _, value = word.partition("=")
        labelled = Label.key == key
        return Instance.label_index.any(
            labelled if value in ("", "*") else labelled & (Label.value == value)
        )

    # Compute allows no capitals in these.
    columns = [
        Instance.name,
        Instance.zone,
        Instance.internal_ip,
        Instance.group,
        Instance.template,
    ]
    in_label = (column.contains(word, autoescape=True) for column in (Label.key, Label.value))
    places = [
        *(column.contains(word, autoescape=True) for column in columns),
        Instance.minion_id.icontains(word, autoescape=True),
        Instance.ref.in_(select(Label.ref).where(or_(*in_label))),
    ]
    if _ID_OR_FINGERPRINT.fullmatch(word):
        places.append(Instance.instance_id.contains(word))
        places.append(Instance.ref.in_(select(Key.ref).where(Key.fingerprint.contains(word))))
    return or_(*places)
