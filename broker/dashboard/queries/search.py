"""Finds VMs by whatever an operator has at hand: a name, a label, a minion id, a fingerprint."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from pydantic import Field
from sqlalchemy import ColumnElement, and_, false, func, or_, select, text
from sqlalchemy.orm import selectinload

from broker.dashboard import wording
from broker.dashboard.queries import attention
from broker.errors import Problem
from broker.model import RUNNING, Principal, Stage
from broker.runtime import queries
from broker.store.tables import Instance, Key, Label
from broker.store.tables.instances import SUSPECT
from broker.store.transaction import Snapshot

PAGE_SIZE = 50

# Shorter words, such as "db", would match most fingerprints by chance.
_ID_OR_FINGERPRINT = re.compile(r"[0-9a-f]{8,}|[0-9a-f]{1,2}(:[0-9a-f]{0,2})+")


class Words(queries.Request):
    q: str = Field("", max_length=500)
    """Words that must all match."""
    page: int = Field(1, ge=1, le=1_000_000)

    @property
    def filters(self) -> dict[str, object]:
        return self.model_dump(exclude_defaults=True, exclude={"page"})

    def conditions(self, db: Snapshot, who: Principal) -> Iterator[ColumnElement[bool]]:
        yield queries.seen_by(who, Instance.project)
        for word in dict.fromkeys(self.q.lower().split()):
            yield _matches(db, who, word)


class Search(Words):
    stage: Stage | Literal["not_running", "deleted"] | None = None
    source: queries.Text | None = None
    group: queries.Name | None = None
    trouble: queries.Text | None = None

    def conditions(self, db: Snapshot, who: Principal) -> Iterator[ColumnElement[bool]]:
        yield from super().conditions(db, who)
        yield _shown_as(self.stage)
        for field in ("source", "group"):
            if wanted := getattr(self, field):
                yield getattr(Instance, field) == wanted
        if self.trouble:
            kinds = attention.troubles(db.now)
            if self.trouble not in kinds:
                detail = f"Check the trouble. It must be one of: {', '.join(kinds)}."
                raise Problem(422, "invalid_request", detail)
            yield and_(text(SUSPECT), kinds[self.trouble].condition)


class Found(NamedTuple):
    rows: Sequence[Any]
    total: int
    page: int
    # How many come before this page.
    skipped: int


def find(db: Snapshot, who: Principal, wanted: Search, size: int = PAGE_SIZE) -> Found:
    """One page of the VMs that match, with their keys, the most urgent first."""
    first = Instance.gone_at.desc() if wanted.stage == "deleted" else attention.urgency(db.now)
    query = select(Instance.ref).where(*wanted.conditions(db, who))
    found = paged(db, query.order_by(first, Instance.name, Instance.ref), wanted.page, size)
    return found._replace(rows=load(db, [row.ref for row in found.rows]))


def paged(db: Snapshot, query: queries.Query, page: int, size: int = PAGE_SIZE) -> Found:
    skipped = (page - 1) * size
    rows = db.session.execute(query.offset(skipped).limit(size)).all()
    total = len(rows)
    if skipped or total == size:
        counting = query.with_only_columns(func.count(), maintain_column_froms=True)
        total = db.session.execute(counting.order_by(None)).scalar_one()
    if skipped and not rows:  # the page has emptied since it was linked to
        return paged(db, query, max(1, math.ceil(total / size)), size)
    return Found(rows, total, page, skipped)


def load(db: Snapshot, refs: Sequence[str]) -> list[Instance]:
    """With their keys, in the order given."""
    query = select(Instance).where(Instance.ref.in_(refs)).options(selectinload(Instance.keys))
    found = {vm.ref: vm for vm in db.session.scalars(query)} if refs else {}
    return [found[ref] for ref in refs]


def _shown_as(stage: str | None) -> ColumnElement[bool]:
    """Selects by what `wording.shown_stage` gives."""
    if stage == "deleted":
        return Instance.gone_at.is_not(None)
    exists = Instance.gone_at.is_(None)
    idle = (Instance.status != RUNNING) & Instance.stage.not_in(wording.SHOWN_WHEN_STOPPED)
    if stage == "not_running":
        return exists & idle
    return exists & (Instance.stage == stage) & ~idle if stage else exists


def _matches(db: Snapshot, who: Principal, word: str) -> ColumnElement[bool]:
    """The VMs that one lower-case word of a search finds."""
    if not word.isprintable():  # SQLite would end the pattern at a NUL
        return false()
    if "=" in word:
        return _labelled(db, who, *word.split("=", 1))
    if word.count("/") in (1, 2):
        *place, handle = word.split("/")
        in_place = zip((Instance.zone, Instance.project), reversed(place), strict=False)
        named = Instance.name.startswith(handle, autoescape=True) | (Instance.instance_id == handle)
        return and_(named, *(column == part for column, part in in_place))

    word = word.removesuffix("…").removesuffix("...") or word  # as the timeline ends a fingerprint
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
        Instance.project == word,
        Instance.service_account == word,
        Instance.minion_id.icontains(word, autoescape=True),
        Instance.ref.in_(select(Label.ref).where(or_(*in_label))),
    ]
    if _ID_OR_FINGERPRINT.fullmatch(word):
        written = Key.fingerprint if ":" in word else func.replace(Key.fingerprint, ":", "")
        places.append(Instance.instance_id.contains(word))
        places.append(Instance.ref.in_(select(Key.ref).where(written.contains(word))))
    return or_(*places)


def _labelled(db: Snapshot, who: Principal, key: str, value: str) -> ColumnElement[bool]:
    """A whole value finds only itself. One that no VM has is taken for the start of a value."""
    if value in ("", "*"):
        return Instance.label_index.any(Label.key == key)
    whole = (Label.key == key) & (Label.value == value)
    example = select(Label.ref).join(Instance).where(whole, queries.seen_by(who, Instance.project))
    if db.session.scalar(example.limit(1)):
        return Instance.label_index.any(whole)
    begun = Label.value.startswith(value, autoescape=True)
    return Instance.label_index.any((Label.key == key) & begun)
