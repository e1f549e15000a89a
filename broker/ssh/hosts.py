"""Lists VMs with their host keys, always within what the caller may see."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, TypedDict

from pydantic import Field
from sqlalchemy import exists, select, true, tuple_
from sqlalchemy.orm import aliased

from broker.instances import listing
from broker.model import RUNNING, Principal
from broker.runtime import queries
from broker.ssh import names, parsing, pins, views
from broker.store.tables import HostKeys, Instance
from broker.store.transaction import Snapshot

_Successor = aliased(Instance)
# Until its deletion is confirmed, a VM can share its name and addresses with its successor.
_REPLACED = exists().where(
    _Successor.project == Instance.project,
    _Successor.zone == Instance.zone,
    _Successor.name == Instance.name,
    _Successor.ref != Instance.ref,
    # A group's repair may keep the time of creation.
    tuple_(_Successor.created_at, _Successor.started_at)
    >= tuple_(Instance.created_at, Instance.started_at),
    _Successor.gone_at.is_(None),
)
# Nothing keeps the names of a VM up to date once no source selects it.
_CURRENT = Instance.selected & ~_REPLACED
_CHANGED = Instance.ref.in_(
    select(HostKeys.ref).where(HostKeys.changed_at.is_not(None)).correlate(None)
)

_NAMED = (*listing.ORDER, *names.SHAREABLE)
_FACTS = (Instance.minion_id, Instance.source, Instance.group, Instance.labels)


class Host(views.HostKeys):
    dns_name: Annotated[str, Field(examples=["web-1.europe-west1-c.c.acme-prod.internal"])]
    alias: Annotated[str, Field(examples=["compute.8123456789012345678"])]
    internal_ip: str | None
    external_ip: str | None
    group: str | None
    labels: dict[str, str]


class HostList(TypedDict):
    revision: int
    host_keys: list[Host]
    next: str | None


class HostListing(listing.InstanceListing):
    changed: bool = False
    """Only VMs whose changed host keys await an operator."""
    ready: bool = False
    """Only VMs that are running, and ready as a wait for `ready` means it."""


def get(db: Snapshot, who: Principal, address: listing.Address) -> views.HostKeys:
    return pins.describe(listing.find(db, who, address))


def page(db: Snapshot, who: Principal, wanted: HostListing) -> HostList:
    query = with_keys(wanted, who, *_FACTS, *HostKeys.__table__.c).where(
        _CHANGED if wanted.changed else true(),
        Instance.ready & (Instance.status == RUNNING) if wanted.ready else true(),
    )
    found, more = wanted.cut(queries.records(db, wanted.page(query, *listing.ORDER)))
    return {
        "revision": db.revision,
        "host_keys": list(map(_host, found)),
        "next": queries.cursor_at(found[-1], *listing.ORDER) if more else None,
    }


def matching(wanted: listing.InstanceFilter, who: Principal, *columns: Any) -> queries.Query:
    return wanted.narrow(select(*columns), who).where(_CURRENT)


def with_keys(wanted: listing.InstanceFilter, who: Principal, *columns: Any) -> queries.Query:
    """Each VM's names and these columns. Those of `HostKeys` are null for a VM that has none."""
    return matching(wanted, who, *_NAMED, *columns).outerjoin_from(Instance, HostKeys)


def served(db: Snapshot, refs: Sequence[str]) -> dict[str, parsing.KeySet]:
    """For each of these VMs that has keys to serve."""
    query = select(HostKeys.ref, HostKeys.keys).where(~HostKeys.withheld)
    return {ref: keys for ref, keys in queries.rows_for(db, query, HostKeys.ref, refs) if keys}


def count_changed(db: Snapshot, who: Principal) -> Counter[str]:
    """By source."""
    # A subquery, since in a join SQLite would start from all the VMs, not from the few changes.
    owner = listing.InstanceFilter().narrow(select(Instance.source), who)
    source = owner.where(Instance.ref == HostKeys.ref, _CURRENT).scalar_subquery()
    query = select(source).select_from(HostKeys).where(HostKeys.changed_at.is_not(None))
    return Counter(filter(None, db.session.scalars(query)))


def _host(vm: Any) -> Host:
    return {
        **views.host_keys(vm, vm),
        "dns_name": names.internal_dns(vm),
        "alias": names.alias(vm),
        "internal_ip": vm.internal_ip,
        "external_ip": vm.external_ip,
        "group": vm.group,
        "labels": vm.labels,
    }
