"""Records how polling goes. Calls are made for a project, so all its sources have one health."""

import hashlib
from collections.abc import Mapping, Sequence
from datetime import timedelta

from sqlalchemy import delete, exists, select, update

from broker.config import Settings
from broker.events.types import EventType
from broker.instances import outages, zone_health
from broker.model import Fault, KeyState
from broker.store.tables import Instance, Key, Outage, SourceHealth
from broker.store.transaction import Snapshot, Transaction

# A project with approved keys is watched for deletions even when no source names it. Its health is
# then kept under its id and this suffix, which no source's name can have.
REMOVED = " (removed)"


def removed_projects(db: Snapshot) -> list[str]:
    """The projects that are watched only because they still have approved keys."""
    query = select(SourceHealth.project).where(SourceHealth.name.endswith(REMOVED))
    removed = set(db.session.scalars(query)) - set(db.settings.projects)
    return [project for project in sorted(removed) if _has_approved_keys(db, project)]


def open_project(tx: Transaction, project: str) -> tuple[bool, dict[str, Fault]]:
    """Give each source a row. Returns whether the settings are new to them, and their faults."""
    names = [source.name for source in tx.settings.sources if source.project == project]
    if not names and _has_approved_keys(tx, project):
        names = [project + REMOVED]
    mine, named = SourceHealth.project == project, SourceHealth.name.in_(names)
    tx.session.execute(delete(SourceHealth).where(named & ~mine))
    stored = {row.name for row in _rows(tx, project)}
    if len(stored - set(names)) == len(set(names) - stored) == 1:
        _rename(tx, *(stored - set(names)), *(set(names) - stored))
    tx.session.execute(delete(SourceHealth).where(mine & ~named))
    for name in set(names) - {row.name for row in _rows(tx, project)}:
        tx.session.add(
            SourceHealth(name=name, project=project, settings_digest="", unreachable=[], faults=[])
        )
    rows = _rows(tx, project)
    for row in rows:
        row.listing_began_at = None
    faults = {
        f["call"]: Fault(f["code"], f["detail"], f["lasting"]) for r in rows for f in r.faults
    }
    return any(row.settings_digest != _digest(tx.settings) for row in rows), faults


def settle_project(tx: Transaction, project: str) -> None:
    """Note that the present settings have been applied to all of the project's VMs."""
    for row in _rows(tx, project):
        row.settings_digest = _digest(tx.settings)


def record_listing_start(tx: Transaction, project: str) -> None:
    for row in _rows(tx, project):
        row.listing_began_at = tx.now


def record_listing(
    tx: Transaction, project: str, took: float, unreachable: list[str], check_lag: float = 0
) -> None:
    began_at = tx.now - timedelta(seconds=took)
    for row in _rows(tx, project):
        outages.end_by_now(tx, row.name)
        if row.listed_at is not None:
            whole = outages.is_gap(tx, row.listed_at, began_at)
            for extent in [""] if whole else {*row.unreachable, *unreachable}:
                outages.add(tx, row.name, extent, row.listed_at)
        row.listed_at, row.unreachable, row.listing_began_at = tx.now, unreachable, None
        row.listing_seconds, row.check_lag_seconds = took, check_lag
        zone_health.review(tx, row)


def record_faults(tx: Transaction, project: str, faults: Mapping[str, Fault]) -> None:
    listed = [{"call": call, **fault._asdict()} for call, fault in sorted(faults.items())]
    for row in _rows(tx, project):
        data = {"source": row.name, "project": project, "faults": listed}
        if listed and not row.faults:
            row.failing_since = tx.now
            tx.emit(EventType.SOURCE_FAILING, data)
        elif row.faults and not listed:
            row.failing_since = None
            tx.emit(EventType.SOURCE_RECOVERED, data)
        row.faults = listed


def _rename(tx: Transaction, old: str, new: str) -> None:
    """A renamed source keeps its outages, including the one in which it was renamed."""
    tx.session.execute(delete(Outage).where(Outage.source == new))
    tx.session.execute(update(Outage).where(Outage.source == old).values(source=new))
    tx.session.get_one(SourceHealth, old).name = new
    tx.session.flush()


def _has_approved_keys(db: Snapshot, project: str) -> bool:
    approved = Instance.keys.any(Key.state == KeyState.APPROVED)
    return bool(db.session.scalar(select(exists().where(Instance.project == project, approved))))


def _rows(db: Snapshot, project: str) -> Sequence[SourceHealth]:
    return db.session.scalars(select(SourceHealth).where(SourceHealth.project == project)).all()


def _digest(settings: Settings) -> str:
    return hashlib.sha256(settings.model_dump_json(include={"sources"}).encode()).hexdigest()
