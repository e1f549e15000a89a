"""Follows a source through a change of name, so that it keeps its minion ids and its pause."""

from collections import defaultdict

from sqlalchemy import select, update

from broker.model import KeyState
from broker.store import source_names
from broker.store.tables import Instance, Key, Pause, SourceName
from broker.store.transaction import Snapshot, Transaction


def former_names(db: Snapshot) -> defaultdict[str, list[str]]:
    """By each source's present name."""
    found = defaultdict(list)
    for old in db.session.scalars(select(SourceName)).all():
        present = source_names.present(db, old.name)
        if present and present != old.name:
            found[present].append(old.name)
    return found


def apply(tx: Transaction, project: str) -> None:
    """Store the new names. Approved and held keys get theirs when their VMs are reviewed."""
    settled = Key.state.in_([KeyState.REVOKED, KeyState.REJECTED])
    in_project = Key.ref.in_(select(Instance.ref).where(Instance.project == project))
    for name, former in former_names(tx).items():
        keys = update(Key).where(Key.source.in_(former), settled, in_project)
        tx.session.execute(keys.values(source=name))
        pauses = select(Pause).where(Pause.project == project, Pause.source.in_(former))
        for pause in tx.session.scalars(pauses).all():
            tx.session.delete(pause)
            made = {"paused_at": pause.paused_at, "paused_by": pause.paused_by}
            tx.session.merge(Pause(project=project, source=name, **made))
