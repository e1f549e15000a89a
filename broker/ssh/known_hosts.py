"""Writes host keys in the format of OpenSSH's known_hosts.

A name that two of the VMs have is left out, or each could pass for the other.
"""

from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

from sqlalchemy import func, select, union_all

from broker.instances import listing
from broker.model import Principal
from broker.runtime import queries
from broker.ssh import hosts, names, views
from broker.store.tables import HostKeys
from broker.store.transaction import Snapshot

VMS_AT_ONCE = 1000

_KEYS = (HostKeys.keys, HostKeys.withheld)


class Wanted(listing.InstanceFilter):
    host: (
        Annotated[str, queries.shaped("[!-~]{1,300}", "a host's name or address", "web-1")] | None
    ) = None
    """Only the keys for this name or address. A VM's bare name counts too."""


class Place(NamedTuple):
    """How far a long answer has got."""

    cursor: str | None = None
    shared: frozenset[str] | None = None


def render(
    db: Snapshot, place: Place, *, who: Principal, wanted: Wanted
) -> tuple[bytes, Place | None]:
    """One part of the answer, and where the next begins."""
    query = hosts.with_keys(wanted, who, *_KEYS)
    if wanted.host is not None:
        host = wanted.host.lower()
        found = queries.records(db, query.where(names.might_be_called(host)))
        called = [vm for vm in found if host in (vm.name, *names.of(vm))]
        return (_lines(called[0], [host]).encode() if len(called) == 1 else b""), None

    shared = _shared_names(db, who, wanted) if place.shared is None else place.shared
    paging = queries.Paging(limit=VMS_AT_ONCE, cursor=place.cursor)
    vms, more = paging.cut(queries.records(db, paging.page(query, *listing.ORDER)))
    text = "".join(_lines(vm, _own_names(vm, shared)) for vm in vms)
    following = Place(queries.cursor_at(vms[-1], *listing.ORDER), shared) if more else None
    return text.encode(), following


def _own_names(vm: Any, shared: frozenset[str]) -> list[str]:
    # No other VM can have the first or the last, whatever host name it was given.
    internal_dns, *others, alias = names.of(vm)
    return [internal_dns, *(name for name in others if name not in shared), alias]


def _lines(vm: Any, called: Iterable[str]) -> str:
    listed = ",".join(called)
    return "".join(f"{listed} {key}\n" for key in views.served(vm).values())


def _shared_names(db: Snapshot, who: Principal, wanted: Wanted) -> frozenset[str]:
    each = (
        hosts.matching(wanted, who, column.label("name")).where(column.is_not(None))
        for column in names.SHAREABLE
    )
    name = union_all(*each).subquery().c.name
    return frozenset(db.session.scalars(select(name).group_by(name).having(func.count() > 1)))
