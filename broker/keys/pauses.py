"""Stops and restarts a source's unattended approvals. Revocations and operators' actions go on."""

from collections.abc import Sequence
from typing import TypedDict

from broker.auth import visibility
from broker.events.types import EventType
from broker.keys import decisions, renames
from broker.keys.changes import KeyChange
from broker.model import KeyState, Principal
from broker.runtime.queries import Time
from broker.runtime.runtime import Runtime
from broker.store.tables import Instance, Key, Pause
from broker.store.transaction import Snapshot, Transaction, iso


class PauseView(TypedDict):
    paused_at: Time | None
    paused_by: str | None


class PauseResult(PauseView):
    source: str
    changes: list[KeyChange]


async def set_paused(
    runtime: Runtime, who: Principal, source: str, paused: bool, note: str | None = None
) -> PauseResult:
    made = decisions.Decisions()

    def store_and_review(tx: Transaction) -> tuple[PauseView, Sequence[str]]:
        pause = store(tx, who, source, paused, note)
        made.begin(tx)
        return pause, made.review_affected(waiting_vms(tx, source), decisions.AT_ONCE)

    pause, left = await runtime.write(store_and_review)
    await made.review_affected_in_steps(runtime, left)
    changes = [change for change in made.changes.net() if who.sees(change["project"])]
    return {"source": source, **pause, "changes": changes}


def describe(db: Snapshot, project: str, source: str) -> PauseView:
    if row := db.session.get(Pause, (project, source)):
        return {"paused_at": iso(row.paused_at), "paused_by": row.paused_by}
    return {"paused_at": None, "paused_by": None}


def store(tx: Transaction, who: Principal, name: str, paused: bool, note: str | None) -> PauseView:
    [source] = visibility.sources(tx.settings, who, [name])
    renames.apply(tx, source.project)
    row = tx.session.get(Pause, (source.project, name))
    if paused != (row is not None):
        about = {"source": name, "project": source.project}
        if row:
            tx.session.delete(row)
        else:
            tx.session.add(Pause(**about, paused_at=tx.now, paused_by=who.name))
        tx.session.flush()
        kind = EventType.SOURCE_PAUSED if paused else EventType.SOURCE_RESUMED
        tx.emit(kind, about, actor=who.name, note=note)
        tx.log(kind, **about, actor=who.name, note=note)
    return describe(tx, source.project, name)


def waiting_vms(db: Snapshot, source: str) -> list[str]:
    """Those whose key is held, or has yet to move to this source."""
    waiting = (Key.state == KeyState.HELD) | Instance.key_flag.is_not(None)
    return decisions.vms_with_a_key(
        db, Instance.gone_at.is_(None) & (Instance.source == source) & waiting
    )
