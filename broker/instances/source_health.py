"""Records how polling goes. Calls are made for a project, so all its sources have one health."""

import hashlib
from collections.abc import Mapping, Sequence
from datetime import timedelta

from sqlalchemy import delete, select

from broker.config import Settings
from broker.events.types import EventType
from broker.instances import outages
from broker.model import Fault
from broker.store.tables import SourceHealth
from broker.store.transaction import Snapshot, Transaction


def open_project(tx: Transaction, project: str) -> tuple[bool, dict[str, Fault]]:
    """Give each source a row. Returns whether the settings are new to them, and their faults."""
    names = [source.name for source in tx.settings.sources if source.project == project]
    mine, named = SourceHealth.project == project, SourceHealth.name.in_(names)
    tx.session.execute(delete(SourceHealth).where((mine & ~named) | (named & ~mine)))
    for name in set(names) - {row.name for row in _rows(tx, project)}:
        tx.session.add(
            SourceHealth(name=name, project=project, settings_digest="", unreachable=[], faults=[])
        )
    rows = _rows(tx, project)
    faults = {
        f["call"]: Fault(f["code"], f["detail"], f["lasting"]) for r in rows for f in r.faults
    }
    return any(row.settings_digest != _digest(tx.settings) for row in rows), faults


def settle_project(tx: Transaction, project: str) -> None:
    """Note that the present settings have been applied to all of the project's VMs."""
    for row in _rows(tx, project):
        row.settings_digest = _digest(tx.settings)


def record_listing(tx: Transaction, project: str, took: float, unreachable: list[str]) -> None:
    began_at = tx.now - timedelta(seconds=took)
    for row in _rows(tx, project):
        if row.listed_at is not None:
            whole = outages.is_gap(tx, row.listed_at, began_at)
            for extent in [""] if whole else {*row.unreachable, *unreachable}:
                outages.add(tx, row.name, extent, row.listed_at)
        row.listed_at, row.unreachable = tx.now, unreachable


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


def _rows(db: Snapshot, project: str) -> Sequence[SourceHealth]:
    return db.session.scalars(select(SourceHealth).where(SourceHealth.project == project)).all()


def _digest(settings: Settings) -> str:
    return hashlib.sha256(settings.model_dump_json(include={"sources"}).encode()).hexdigest()
