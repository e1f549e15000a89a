"""Finds and lists instances, always within what the caller may see."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, TypedDict

from pydantic import Field
from sqlalchemy import ColumnElement, bindparam, func, select

from broker.errors import Problem
from broker.instances import staleness, views
from broker.model import Flag, KeyState, Principal, Stage, instance_ref
from broker.runtime import queries
from broker.store.tables import Attribute, Instance, Key, Label
from broker.store.transaction import Snapshot

ORDER = (Instance.project, Instance.zone, Instance.name, Instance.instance_id)
# At most so many matches are fetched by their refs, and sorted afterwards.
FEW = 500
_ROW_BYTES = 100

_SHOWN = {
    "ref",
    "gone_at",
    "selected",
    "unreadable_since",
    "source_flag",
    "key_flag",
    "read_flags",
    *views.Instance.__annotations__,
}
_SELECT_SHOWN = select(*(column for column in Instance.__table__.c if column.key in _SHOWN))
_SELECT_MAPPED = select(Instance)
_ATTRIBUTES = select(Attribute.path, Attribute.value).where(Attribute.ref == bindparam("ref"))
_ATTRIBUTE = _ATTRIBUTES.where(Attribute.path == bindparam("path"))
_VALUES = select(Attribute.ref, Attribute.path, Attribute.value)
_SIZES = select(
    Attribute.ref, func.sum(func.length(Attribute.value) + func.length(Attribute.path) + _ROW_BYTES)
).group_by(Attribute.ref)
# Several VMs can have one minion id, but the minion is the one whose key is approved.
_HOLDER_FIRST = queries.first(Instance.keys.any(Key.state == KeyState.APPROVED))


class Address(NamedTuple):
    project: str
    zone: str
    # A name, or an instance id.
    handle: str


class InstanceFilter(queries.Request):
    project: queries.Project | None = None
    zone: queries.Name | None = None
    name: queries.Name | None = None
    label: tuple[queries.Label, ...] = Field((), max_length=64)
    """`key=value`, or `key=*` for any value. Repeatable; all must match."""
    group: queries.Name | None = None
    template: queries.Name | None = None
    source: queries.Text | None = None
    minion_id: queries.MinionId | None = None
    stage: tuple[Stage, ...] = ()
    """Repeatable; any may match."""

    def narrow[Q: queries.Query](self, query: Q, who: Principal) -> Q:
        """To the VMs that exist, match, and may be seen."""
        query = query.where(Instance.gone_at.is_(None), queries.seen_by(who, Instance.project))
        for field in ("project", "zone", "name", "group", "template", "source", "minion_id"):
            if (wanted := getattr(self, field)) is not None:
                query = query.where(getattr(Instance, field) == wanted)
        query = query.where(*map(Instance.label_index.any, self.label_matches()))
        return query.where(Instance.stage.in_(self.stage)) if self.stage else query

    def candidates(self, db: Snapshot) -> Sequence[str] | None:
        """The VMs with a rare label or stage. SQLite can't tell that it is rare, and reads all."""
        probes = [select(Label.ref).where(match) for match in self.label_matches()]
        if self.stage:
            existing = select(Instance.ref).where(Instance.gone_at.is_(None))
            probes.append(existing.where(Instance.stage.in_(self.stage)))
        found = (db.session.scalars(probe.limit(FEW + 1)).all() for probe in probes)
        return next((refs for refs in found if len(refs) <= FEW), None)

    def label_matches(self) -> list[ColumnElement[bool]]:
        return [
            Label.key == key if value == "*" else (Label.key == key) & (Label.value == value)
            for key, _, value in (label.partition("=") for label in self.label)
        ]


class InstanceListing(queries.Paging, InstanceFilter):
    pass


class InstanceList(TypedDict):
    revision: int
    instances: list[views.Instance]
    next: str | None


def find(db: Snapshot, who: Principal, address: Address, *, or_gone: bool = False) -> Instance:
    vm = db.session.scalar(_lookup(_SELECT_MAPPED, address.handle.isdigit()), _parameters(address))
    return _require(vm, who, address, or_gone)


def _find_record(db: Snapshot, who: Principal, address: Address) -> Any:
    query = _lookup(_SELECT_SHOWN, address.handle.isdigit())
    found = queries.records(db, query, **_parameters(address))
    return _require(found[0] if found else None, who, address)


def _parameters(address: Address) -> dict[str, str]:
    return {**address._asdict(), "ref": instance_ref(*address)}


@cache
def _lookup(query: queries.Query, by_id: bool) -> queries.Query:
    if by_id:
        return query.filter_by(ref=bindparam("ref"))
    named = query.filter_by(
        project=bindparam("project"), zone=bindparam("zone"), name=bindparam("handle")
    )
    # Until its deletion is confirmed, a VM can share its name with its successor.
    return named.order_by(Instance.gone_at.is_not(None), Instance.created_at.desc()).limit(1)


def _require(
    vm: Instance | None, who: Principal, address: Address, or_gone: bool = False
) -> Instance:
    project, _, handle = address
    if vm is None or not who.sees(project):
        detail = (
            f"No VM {'/'.join(address)} is known. Check its labels, or try `broker why {handle}`."
        )
        raise Problem(404, "unknown_instance", detail)
    if vm.gone_at and not or_gone:
        raise Problem(404, "instance_gone", f"The VM {'/'.join(address)} was deleted.")
    return vm


def get(db: Snapshot, who: Principal, address: Address) -> views.Instance:
    vm = _find_record(db, who, address)
    published = db.connection.execute(_ATTRIBUTES, {"ref": vm.ref})
    return views.instance(vm, views.nest((path, value) for path, value in published), db.now)


def attribute(db: Snapshot, who: Principal, address: Address, path: str) -> str:
    vm = _find_record(db, who, address)
    if stale := staleness.cause(vm, db.now):
        raise Problem(409, "stale", f"The VM's attributes may be out of date. {stale}")
    row = db.connection.execute(_ATTRIBUTE, {"ref": vm.ref, "path": path}).first()
    if row is None and Flag.OVERSIZED in vm.read_flags:
        raise Problem(409, Flag.OVERSIZED, f"The VM is oversized, so {path} is not stored.")
    if row is None:
        detail = f"The VM has not published {path}. To wait for it, use /v1/wait."
        raise Problem(404, "unknown_attribute", detail)
    return str(row.value)


def page(db: Snapshot, who: Principal, wanted: InstanceListing) -> InstanceList:
    """It may end short of `limit`, since one VM can have megabytes of attributes."""
    query = wanted.narrow(_SELECT_SHOWN, who)
    if (refs := wanted.candidates(db)) is not None:
        query = query.where(Instance.ref.in_(refs))
    order: tuple[Any, ...] = ORDER
    if wanted.minion_id:
        order = (_HOLDER_FIRST, *ORDER)
        query = query.add_columns(_HOLDER_FIRST)
    found, more = wanted.cut(queries.records(db, wanted.page(query, *order)))
    fitting = found[: _how_many_fit(db, [vm.ref for vm in found])]
    more = more or len(fitting) < len(found)
    return {
        "revision": db.revision,
        "instances": list(_shown(db, fitting).values()),
        "next": queries.cursor_at(fitting[-1], *order) if more else None,
    }


def sizes(db: Snapshot, refs: Sequence[str], path: str = "") -> dict[str, int]:
    """About how much memory each VM's attributes take, without fetching them."""
    query = _at(_SIZES, path)
    return dict.fromkeys(refs, 0) | dict(queries.rows_for(db, query, Attribute.ref, refs))


def _how_many_fit(db: Snapshot, refs: Sequence[str]) -> int:
    if len(refs) <= 1:
        return len(refs)
    return bisect_left(list(accumulate(sizes(db, refs).values())), queries.PAGE_BYTES) + 1


def _shown(db: Snapshot, vms: Sequence[Any]) -> dict[str, views.Instance]:
    published = attributes(db, [vm.ref for vm in vms])
    return {vm.ref: views.instance(vm, published[vm.ref], db.now) for vm in vms}


def attributes(
    db: Snapshot, refs: Sequence[str], path: str = ""
) -> dict[str, views.GuestAttributes]:
    """All of each VM's attributes, or those of one `namespace/`, or the one at `namespace/key`."""
    found = defaultdict(list)
    for ref, at, value in queries.rows_for(db, _at(_VALUES, path), Attribute.ref, refs):
        found[ref].append((at, value))
    return {ref: views.nest(found[ref]) for ref in refs}


@lru_cache
def _at(query: queries.Query, path: str) -> queries.Query:
    if path.endswith("/"):
        end = path[:-1] + "0"  # "0" follows "/"
        return query.where(Attribute.path >= path, Attribute.path < end)
    return query.where(Attribute.path == path) if path else query
