"""Lists keys."""

from datetime import timedelta
from functools import cache
from typing import Any, Literal, TypedDict

from pydantic import Field
from sqlalchemy import bindparam, or_, select

from broker.auth import visibility
from broker.instances import listing
from broker.keys import views
from broker.model import KeyState, Principal
from broker.runtime import queries
from broker.store.tables import Instance, Key
from broker.store.transaction import Snapshot

REVOKED_LISTED_FOR = timedelta(days=90)

_SHOWN = [column for column in Key.__table__.c if column.key in views.Key.__annotations__]
_FILTERED = {
    column.key: column
    for column in (
        *(Instance.project, Instance.zone, Instance.name, Instance.group, Instance.service_account),
        *(Key.minion_id, Key.fingerprint),
    )
}
_APPROVED_FIRST = queries.first(Key.state == KeyState.APPROVED)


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
    equal = {name: value for name in _FILTERED if (value := getattr(wanted, name)) is not None}
    if wanted.service_account:
        equal["service_account"] = wanted.service_account.strip().lower()
    states = frozenset(KeyState if "all" in wanted.state else map(KeyState, wanted.state))
    query = _matching(states, *equal)
    if who.projects is not None:
        query = query.where(queries.seen_by(who, Instance.project))
    if wanted.source:
        visibility.sources(db.settings, who, wanted.source)
        query = query.where(Key.source.in_(wanted.source))
    if wanted.label:
        labelled = listing.InstanceFilter(label=wanted.label).label_matches()
        query = query.where(*map(Instance.label_index.any, labelled))
    if KeyState.APPROVED in states and not (equal or wanted.cursor):
        # Always true. Given a place to start, SQLite reads in order and doesn't sort every key.
        query = query.where(Instance.project > "")
    order: tuple[Any, ...] = (*listing.ORDER, Key.fingerprint)
    if wanted.minion_id and states != {KeyState.APPROVED}:
        order = (_APPROVED_FIRST, *order)
        query = query.add_columns(_APPROVED_FIRST)
    oldest = db.now - REVOKED_LISTED_FOR
    rows, more = wanted.cut(queries.records(db, wanted.page(query, *order), oldest=oldest, **equal))
    return {
        "revision": db.revision,
        "keys": [views.key(row, row) for row in rows],
        "next": queries.cursor_at(rows[-1], *order) if more else None,
    }


@cache
def _matching(states: frozenset[KeyState], *filters: str) -> queries.Query:
    """Its parameters are those filters, and the time of the `oldest` revocation to list."""
    query = (
        select(*listing.ORDER, Instance.labels, *_SHOWN)
        .join_from(Instance, Key)
        # Of a deleted VM, list only revoked keys: masters must still learn of those.
        .where(or_(Key.state == KeyState.REVOKED, Instance.gone_at.is_(None)))
        .where(or_(Key.state != KeyState.REVOKED, Key.decided_at > bindparam("oldest")))
        .where(*(_FILTERED[name] == bindparam(name) for name in filters))
    )
    if KeyState.APPROVED not in states:
        return query.where(Key.state.in_(states))
    # Nearly every key is approved. Put this way, SQLite doesn't sort them all for each page.
    return query.where(*(Key.state != state for state in KeyState if state not in states))
