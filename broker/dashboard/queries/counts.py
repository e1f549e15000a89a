"""A line in memory for each VM, so that counting and searching a large fleet needs no query.

It is built when the dashboard is first opened. From then on, only the VMs that a commit touched
are read again.
"""

import asyncio
import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from enum import IntEnum
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, and_, select

from broker.dashboard.queries.index import Index
from broker.keys.reasons import Reason
from broker.model import RUNNING, Flag, KeyState, Principal, Stage
from broker.runtime import changes, queries
from broker.runtime.runtime import Runtime
from broker.store.tables import Instance, Key
from broker.store.transaction import Snapshot

# Upper bounds, in seconds, of the bands that times from creation to approval fall into.
APPROVAL_BANDS = (15, 30, 60, 120, 300, 900, 3600)


class Urgency(IntEnum):
    TROUBLED = 0
    KEYLESS = 1
    UNDER_WAY = 2
    SETTLED = 3


class Kind(NamedTuple):
    """All that VMs are counted by. A fleet has far fewer kinds than VMs."""

    project: str
    source: str
    group: str | None
    template: str | None
    stage: Stage
    flags: frozenset[Flag]
    held_keys: int
    held_for: frozenset[Reason]
    approval_band: int | None


class Entry(NamedTuple):
    """Sorts the VMs that need someone first."""

    urgency: Urgency
    name: str
    ref: str
    kind: Kind
    status_since: datetime
    # What a search looks through: words between blanks, and the id and fingerprints.
    words: str
    serials: str


class Census:
    def __init__(self, runtime: Runtime) -> None:
        self.entries = Index[Entry]()
        self._runtime = runtime
        self._by_ref: dict[str, Entry] = {}
        self._counts: Counter[Kind] = Counter()
        self._serial: int | None = None
        self._updating = asyncio.Lock()

    def counts(self, who: Principal) -> dict[Kind, int]:
        return {kind: count for kind, count in self._counts.items() if who.sees(kind.project)}

    async def catch_up(self) -> None:
        async with self._updating:
            latest, entries = await self._runtime.read(_changes, self._serial)
            if latest is None:
                return
            if latest.everything:
                self.entries, self._by_ref = Index(list(entries.values())), entries
                self._counts = Counter(entry.kind for entry in self.entries)
            else:
                for ref in {vm.ref for vm in latest.vms}:
                    self._replace(self._by_ref.get(ref), entries.get(ref))
            self._serial = latest.serial

    def _replace(self, old: Entry | None, new: Entry | None) -> None:
        if old == new:  # as after most reads
            return
        if old:
            del self._by_ref[old.ref]
            self.entries.remove(old)
            self._counts[old.kind] -= 1
            if not self._counts[old.kind]:
                del self._counts[old.kind]
        if new:
            self.entries.add(new)
            self._counts[new.kind] += 1
            self._by_ref[new.ref] = new


def _changes(db: Snapshot, seen: int | None) -> tuple[changes.Changes | None, dict[str, Entry]]:
    latest = changes.since(db, seen)
    if latest is None:
        return None, {}
    if latest.everything:
        entries = sorted(_load(db))
    else:
        chunks = queries.chunks(list({vm.ref for vm in latest.vms}))
        entries = [entry for refs in chunks for entry in _load(db, Instance.ref.in_(refs))]
    return latest, {entry.ref: entry for entry in entries}


def _load(db: Snapshot, *conditions: ColumnElement[bool]) -> Iterator[Entry]:
    connection = db.session.connection()
    existing = and_(Instance.gone_at.is_(None), *conditions)
    keys = defaultdict(list)
    decided = select(Key.ref, Key.fingerprint, Key.state, Key.reasons, Key.approved_at)
    for key in connection.execute(decided.join(Instance).where(existing)):
        keys[key.ref].append(key)
    kinds: dict[Kind, Kind] = {}
    for vm in connection.execute(select(Instance.__table__).where(existing)):
        kind = _kind(vm, keys[vm.ref])
        yield _entry(vm, keys[vm.ref], kinds.setdefault(kind, kind))


def _kind(vm: Any, keys: Sequence[Any]) -> Kind:
    held = [key for key in keys if key.state is KeyState.HELD]
    took = [key.approved_at - vm.created_at for key in keys if key.approved_at]
    return Kind(
        vm.project,
        vm.source,
        vm.group,
        vm.template,
        vm.stage,
        flags=frozenset(map(Flag, vm.read_flags)),
        held_keys=len(held),
        held_for=frozenset(Reason(reason) for key in held for reason in key.reasons),
        approval_band=bisect.bisect(APPROVAL_BANDS, min(took).total_seconds()) if took else None,
    )


def _entry(vm: Any, keys: Sequence[Any], kind: Kind) -> Entry:
    labels = (f"{key}={value}" for key, value in vm.labels.items())
    words = filter(None, (vm.name, vm.minion_id, vm.zone, vm.internal_ip, vm.group, vm.template))
    return Entry(
        _urgency(kind, vm.status),
        vm.name,
        vm.ref,
        kind,
        vm.status_since,
        words=" ".join(("", *words, *labels, "")).lower(),
        serials=" ".join((vm.instance_id, *(key.fingerprint for key in keys))),
    )


def _urgency(kind: Kind, status: str) -> Urgency:
    if kind.held_keys or kind.flags or kind.stage in (Stage.FAILED, Stage.ATTRIBUTES_DISABLED):
        return Urgency.TROUBLED
    if kind.stage is Stage.NO_KEY and status == RUNNING:
        return Urgency.KEYLESS
    return Urgency.SETTLED if kind.stage is Stage.READY else Urgency.UNDER_WAY
