"""Each source's health, freshness and calls spent."""

from collections import Counter
from datetime import timedelta
from typing import Annotated, Literal, TypedDict

from pydantic import Field
from sqlalchemy import Label, SQLColumnExpression, func, select, text

from broker.auth import visibility
from broker.config import Source
from broker.instances import outages, source_health
from broker.instances.facts import PORT_UNREADABLE
from broker.keys import pauses
from broker.model import RUNNING, Principal
from broker.runtime.queries import Time
from broker.store import leases
from broker.store.tables import Instance, Lease, SourceHealth
from broker.store.tables.instances import SUSPECT
from broker.store.transaction import Snapshot, iso

STALE_AFTER = timedelta(minutes=1)

Health = Literal["starting", "ok", "degraded", "behind", "stale", "failing"]


class SourceFault(TypedDict):
    call: Annotated[str, Field(examples=["list"])]
    code: Annotated[str, Field(examples=["permission_denied"])]
    detail: Annotated[str, Field(description="What is wrong, and how to fix it.")]
    lasting: bool


class Spending(TypedDict):
    """The calls of one region. Listings count as the region `global`."""

    last_minute: int
    total: int
    quota_errors: int
    by_minute: Annotated[
        list[tuple[int, int]],
        Field(description="The last hour, as pairs of a minute's Unix time and its calls."),
    ]


class SourceView(pauses.PauseView):
    name: Annotated[str, Field(examples=["acme-prod"])]
    project: Annotated[str, Field(examples=["acme-prod"])]
    labels: dict[str, str]
    service_accounts: list[str]
    minion_id: Annotated[str, Field(description="The template.", examples=["{name}"])]
    key_attribute: Annotated[str, Field(examples=["salt/minion-pub"])]
    health: Health
    faults: list[SourceFault]
    failing_since: Time | None
    unreachable_zones: Annotated[list[str], Field(description="Where listings or all reads fail.")]
    unreadable_ports: Annotated[
        int, Field(description="Running VMs that demand proof, and whose port can't be read.")
    ]
    listed_at: Time | None
    listing_seconds: Annotated[float | None, Field(description="How long the last listing took.")]
    deletion_check_lag_seconds: Annotated[
        float, Field(description="How overdue the oldest check for a deleted VM was by then.")
    ]
    instances: int
    polled_by: Annotated[str | None, Field(description="The replica that polls the project.")]
    calls_per_minute: Annotated[int, Field(description="The budget of each region.")]
    calls: Annotated[dict[str, Spending], Field(description="The project's calls, by region.")]


def describe(db: Snapshot, who: Principal) -> list[SourceView]:
    return _describe(db, visibility.sources(db.settings, who), Instance.source)


def describe_removed(db: Snapshot, who: Principal) -> list[SourceView]:
    """The projects that no source names any more, but that still have approved keys."""
    stand_ins = [
        Source.model_construct(project=project, name=project + source_health.REMOVED, labels={})
        for project in source_health.removed_projects(db)
        if who.sees(project)
    ]
    if not stand_ins:
        return []
    described = _describe(db, stand_ins, Instance.project + source_health.REMOVED)
    for fault in (fault for view in described for fault in view["faults"]):
        fault["detail"] += (
            " Until then, deleted VMs keep their approved keys."
            " To stop watching the project, revoke those with `broker keys revoke`."
        )
    return described


def _describe(
    db: Snapshot, sources: list[Source], counted_under: SQLColumnExpression[str]
) -> list[SourceView]:
    healths = {row.name: row for row in db.session.scalars(select(SourceHealth))}
    held = {row.name: row for row in db.session.scalars(select(Lease))}
    name: Label[str] = counted_under.label("counted_under")
    existing = select(name, func.count()).where(Instance.gone_at.is_(None)).group_by(name)
    counts = dict(db.session.execute(existing).all())
    unreadable_ports = _unreadable_ports(db)
    described: list[SourceView] = []
    for source in sources:
        row = healths.get(source.name) or SourceHealth(faults=[], unreachable=[], failing_zones=[])
        lease = held.get(leases.polling(source.project))
        described.append(
            {
                "name": source.name,
                "project": source.project,
                "labels": source.labels,
                "service_accounts": list(source.service_accounts),
                "minion_id": source.minion_id,
                "key_attribute": source.key_attribute,
                "health": _health(db, row, source.name in unreadable_ports),
                **pauses.describe(db, source.project, source.name),
                "faults": [SourceFault(**fault) for fault in row.faults],  # type: ignore[typeddict-item]
                "failing_since": iso(row.failing_since) if row.failing_since else None,
                "unreachable_zones": sorted({*row.unreachable, *row.failing_zones}),
                "unreadable_ports": unreadable_ports[source.name],
                "listed_at": iso(row.listed_at) if row.listed_at else None,
                "listing_seconds": row.listing_seconds,
                "deletion_check_lag_seconds": row.check_lag_seconds or 0,
                "instances": counts.get(source.name, 0),
                "polled_by": lease.replica if lease and lease.expires_at > db.now else None,
                "calls_per_minute": db.settings.compute.calls_per_minute,
                "calls": lease.handover.get("spending", {}) if lease else {},
            }
        )
    return described


def _unreadable_ports(db: Snapshot) -> Counter[str]:
    faults = select(Instance.source, Instance.proof_fault).where(
        text(SUSPECT), Instance.selected, Instance.status == RUNNING
    )
    found = db.session.execute(faults.where(Instance.proof_fault.is_not(None)))
    return Counter(name for name, fault in found if fault and fault.startswith(PORT_UNREADABLE))


def _health(db: Snapshot, row: SourceHealth, lacks_proof: bool) -> Health:
    if row.faults:
        return "failing"
    if row.listed_at is None:
        return "starting"
    # The next listing is likely to be as slow as the last.
    next_at = row.listed_at + timedelta(seconds=row.listing_seconds or 0)
    if outages.is_gap(db, next_at + STALE_AFTER, db.now):
        return "stale"
    if max(row.listing_seconds or 0, row.check_lag_seconds or 0) > db.settings.compute.minute:
        return "behind"
    return "degraded" if row.unreachable or row.failing_zones or lacks_proof else "ok"
