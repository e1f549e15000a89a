"""What is stored about the VMs that a wait concerns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime
from itertools import takewhile
from typing import Any, NamedTuple

from sqlalchemy import and_, null, select

from broker.auth.tokens import OWNER
from broker.instances import listing, views
from broker.keys.reasons import Reason
from broker.model import KeyState, is_ready
from broker.runtime import queries
from broker.store.tables import Instance, Key
from broker.store.transaction import Snapshot
from broker.waits.request import WaitRequest


class UnapprovedKey(NamedTuple):
    state: KeyState
    reasons: list[Reason]
    pinned: bool
    first_seen_at: datetime


@dataclass(slots=True)
class Member:
    """The fields before `value` are columns of `Instance`."""

    ref: str
    zone: str
    name: str
    instance_id: str
    minion_id: str
    status: str
    created_at: datetime
    gone_at: datetime | None
    selected: bool
    attributes_enabled: bool | None
    guest_status: str | None
    status_since: datetime
    read_at: datetime | None
    read_fault: str | None
    read_flags: list[str]
    # What was waited for, once it is there.
    value: str | dict[str, str] | None
    keys: list[UnapprovedKey] = field(default_factory=list)
    attributes: views.GuestAttributes | None = None


_STORED = takewhile(lambda name: name != "value", (each.name for each in fields(Member)))
_COLUMNS = [getattr(Instance, name) for name in _STORED]

# A request, and the VMs to load again: None for all.
Load = tuple[WaitRequest, frozenset[str] | None]


def load_each(db: Snapshot, loads: Sequence[Load]) -> list[dict[str, Member]]:
    loaded = {each: _load(db, *each) for each in set(loads)}
    return [loaded[each] for each in loads]


def _load(db: Snapshot, request: WaitRequest, refs: frozenset[str] | None) -> dict[str, Member]:
    if request.what == "key":
        approved = and_(Key.ref == Instance.ref, Key.state == KeyState.APPROVED)
        query = select(*_COLUMNS, Key.public_key).outerjoin_from(Instance, Key, approved)
    else:
        query = select(*_COLUMNS, null())
    if request.instance_id:
        query = query.where(Instance.ref == request.ref(request.instance_id))
    else:
        query = request.selector.narrow(query, OWNER)
    if refs is not None:
        query = query.where(Instance.ref.in_(refs))
    rows: Iterable[Any] = db.session.connection().execute(query)
    members = {row[0]: Member(*row) for row in rows}

    if request.what == "key":
        _add_unapproved_keys(db, {ref: m for ref, m in members.items() if m.value is None})
    elif request.what == "ready":
        for member in members.values():
            member.value = "ready" if is_ready(member.guest_status) else None
    else:
        namespace, _, key = request.what.partition("/")
        for ref, found in listing.attributes(db, list(members), request.what).items():
            value = found.get(namespace, {}).get(key) if key else found.get(namespace)
            members[ref].value = value if request.equals in (None, value) else None
    if request.include:
        ready = [ref for ref, member in members.items() if member.value is not None]
        for ref, found in listing.attributes(db, ready).items():
            members[ref].attributes = found
    return members


def _add_unapproved_keys(db: Snapshot, members: dict[str, Member]) -> None:
    for refs in queries.chunks(list(members)):
        query = select(Key.ref, Key.state, Key.reasons, Key.pinned, Key.first_seen_at)
        for ref, state, reasons, pinned, seen in db.session.execute(query.where(Key.ref.in_(refs))):
            members[ref].keys.append(UnapprovedKey(state, list(map(Reason, reasons)), pinned, seen))
