"""What the settings would do to the stored VMs, for `broker doctor`.

The broker's own code applies them to a scratch copy of the database, so the real one is only read.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import StrEnum
from tempfile import TemporaryDirectory
from typing import NamedTuple

from pydantic import SecretStr
from sqlalchemy import and_, select

from broker import logs
from broker.instances import observations
from broker.instances.facts import Facts
from broker.instances.observations import Observation
from broker.model import Flag, KeyState
from broker.runtime import queries
from broker.store import copying, source_names
from broker.store.database import Database
from broker.store.tables import Event, Instance, Key


class Effect(StrEnum):
    DESELECTED = "Would deselect {}. Their attributes would no longer be read."
    ORPHANED = (
        "Would leave the approved keys of {} outside their source. "
        "They stay in force until you reject them or delete the VMs."
    )
    OUTSIDE_THE_RULES = (
        "Would flag the approved keys of {}, which their source's rules would not approve. "
        "They stay in force until you reject them."
    )
    APPROVED = "Would approve the keys of {}."
    RENAMED = "Would change the minion id of {}. Their minions must use the new one."
    MOVED = "Would move {} to another source."
    SELECTED = "Would start to watch {}."


class _State(NamedTuple):
    name: str
    selected: bool
    source: str
    minion_id: str
    source_flag: Flag | None
    key_flag: Flag | None
    approved_key: str | None


def preview(database: Database, listed: Sequence[Facts]) -> dict[Effect, list[str]]:
    """The names of the VMs that each effect would meet. `listed` are those that Compute shows."""
    if not (before := _states(database)):
        return {}
    seen = {
        (ref := f"{vm.project}/{vm.zone}/{vm.instance_id}"): Observation(ref, vm) for vm in listed
    }
    seen |= {ref: Observation(ref) for ref in before}
    with TemporaryDirectory() as folder, logs.silenced():
        url = SecretStr(f"sqlite:///{folder}/scratch.db")
        with Database(database.settings.model_copy(update={"database": url})) as scratch:
            copying.copy_snapshot(database, scratch, without=[Event.__tablename__])
            before = _states(scratch)  # a running broker has gone on meanwhile
            with scratch.write() as tx:
                source_names.record(tx)
            for some in queries.chunks(list(seen.values())):
                with scratch.write() as tx:
                    observations.record(tx, some)
            after = _states(scratch)
    names = defaultdict(list)
    for ref, new in after.items():
        for effect in _effects(before.get(ref), new):
            names[effect].append(new.name)
    return {effect: sorted(names[effect]) for effect in Effect if effect in names}


def _states(database: Database) -> dict[str, _State]:
    columns = [getattr(Instance, name) for name in _State._fields[:-1]]
    approved = and_(Key.ref == Instance.ref, Key.state == KeyState.APPROVED)
    query = select(Instance.ref, *columns, Key.fingerprint).outerjoin(Key, approved)
    with database.read() as db:
        rows = db.session.execute(query.where(Instance.gone_at.is_(None)))
        return {ref: _State(*state) for ref, *state in rows}


def _effects(old: _State | None, new: _State) -> Iterator[Effect]:
    if new.selected and not (old and old.selected):
        yield Effect.SELECTED
    if old is None:
        return
    if old.selected and not new.selected:
        yield Effect.DESELECTED
    if new.approved_key and new.source_flag and not old.source_flag:
        yield Effect.ORPHANED
    if new.key_flag and not old.key_flag:
        yield Effect.OUTSIDE_THE_RULES
    if new.approved_key not in (None, old.approved_key):
        yield Effect.APPROVED
    if new.minion_id != old.minion_id:
        yield Effect.RENAMED
    if new.source != old.source:
        yield Effect.MOVED
