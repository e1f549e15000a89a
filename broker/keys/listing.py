"""Lists keys."""

from datetime import timedelta
from typing import Any, Literal, TypedDict

from pydantic import Field
from sqlalchemy import or_, select

from broker.auth import visibility
from broker.instances import listing
from broker.keys import views
from broker.model import KeyState, Principal
from broker.runtime import queries
from broker.store.tables import Instance, Key
from broker.store.transaction import Snapshot

REVOKED_LISTED_FOR = timedelta(days=90)

_SHOWN = [column for column in Key.__table__.c if column.key in views.Key.__annotations__]


class KeyListing(queries.Paging):
    state: tuple[KeyState | Literal["all"], ...] = (KeyState.APPROVED,)
    """Repeatable."""
    source: tuple[queries.Text, ...] = ()
    """Repeatable."""
    project: queries.Project | None = None
    zone: queries.Name | None = None
    name: queries.Name | None = None
    group: queries.Name | None = None
    label: tuple[queries.Label, ...] = Field((), max_length=64)
    """Of the key's VM: `key=value`, or `key=*` for any value. Repeatable; all must match."""
    service_account: queries.Text | None = None
    """That the key's VM runs as."""
    minion_id: queries.MinionId | None = None
    fingerprint: queries.Fingerprint | None = None


class KeyList(TypedDict):
    revision: int
    keys: list[views.Key]
    next: str | None


def page(db: Snapshot, who: Principal, wanted: KeyListing) -> KeyList:
    query = (
        select(*listing.ORDER, Instance.labels, *_SHOWN)
        .join_from(Instance, Key)
        .where(queries.seen_by(who, Instance.project))
        # Of a deleted VM, list only revoked keys: masters must still learn of those.
        .where(or_(Key.state == KeyState.REVOKED, Instance.gone_at.is_(None)))
        .where(or_(Key.state != KeyState.REVOKED, Key.decided_at > db.now - REVOKED_LISTED_FOR))
    )
    if "all" not in wanted.state and KeyState.APPROVED not in wanted.state:
        query = query.where(Key.state.in_(wanted.state))
    elif "all" not in wanted.state:
        # Nearly every key is approved. Put this way, SQLite doesn't sort them all for each page.
        query = query.where(Key.state.not_in(set(KeyState) - set(wanted.state)))
    if wanted.source:
        visibility.sources(db.settings, who, wanted.source)
        query = query.where(Key.source.in_(wanted.source))
    for column in (*listing.ORDER[:3], Instance.group, Key.minion_id, Key.fingerprint):
        if (value := getattr(wanted, column.key)) is not None:
            query = query.where(column == value)
    if wanted.service_account:
        query = query.where(Instance.service_account == wanted.service_account.strip().lower())
    if wanted.label:
        labelled = listing.InstanceFilter(label=wanted.label).label_matches()
        query = query.where(*map(Instance.label_index.any, labelled))
    order: tuple[Any, ...] = (*listing.ORDER, Key.fingerprint)
    if wanted.minion_id and set(wanted.state) != {KeyState.APPROVED}:
        order = (queries.first(Key.state == KeyState.APPROVED), *order)
        query = query.add_columns(order[0])
    rows, more = wanted.cut(queries.records(db, wanted.page(query, *order)))
    return {
        "revision": db.revision,
        "keys": [views.key(row, row) for row in rows],
        "next": queries.cursor_at(rows[-1], *order) if more else None,
    }
