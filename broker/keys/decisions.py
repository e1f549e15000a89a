"""Gathers what the trust rules need about each VM, and applies what they decide.

In a transaction, decisions are stored. On a snapshot they are only remembered, so that later
decisions see them. That is all that a preview is, and why it can't differ from the result.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import selectinload

from broker.instances.views import identity
from broker.keys import renames, rows, trust
from broker.keys.case import Ban, Case, Key
from broker.keys.changes import KeyChanges
from broker.keys.precedents import Precedents
from broker.model import KeyState
from broker.runtime import queries
from broker.runtime.runtime import Runtime
from broker.store import tables
from broker.store.tables import Instance, Pause
from broker.store.transaction import Snapshot, Transaction

# Work on many VMs commits this many at a time, so that no other writer waits long.
AT_ONCE = 50


class Decisions:
    """A series of decisions. It can span transactions: call `begin` in each."""

    def __init__(self) -> None:
        self.changes = KeyChanges()
        self._precedents = Precedents()
        # Other VMs that share one of these are due a review.
        self._minion_ids: set[str] = set()
        self._approved_digests: set[str | None] = set()
        self._banned_digests: set[str | None] = set()
        # But not these VMs, which were decided since a ban last changed, and depend on no other.
        self._settled: set[str] = set()

    def begin(self, db: Snapshot) -> None:
        self.db = db
        self._keys: dict[str, tuple[Key, ...]] = {}
        self._bans: dict[str | None, Ban | None] = {}
        self._former_names: defaultdict[str, list[str]] | None = None
        self._precedents.catch_up(db)

    def load(self, refs: Collection[str]) -> dict[str, Instance]:
        """These VMs, having fetched in a few queries all that their cases will need."""
        query = select(Instance).where(Instance.ref.in_(refs)).options(selectinload(Instance.keys))
        vms = {vm.ref: vm for vm in self.db.session.scalars(query)}
        self.prepare(vms.values())
        return vms

    def prepare(self, vms: Collection[Instance]) -> None:
        digests = {key.digest for vm in vms for key in vm.keys.values()}
        self.fetch({vm.minion_id for vm in vms if vm.keys}, digests)

    def case(self, vm: Instance, new_digest: str | None = None, minion_id: str = "") -> Case:
        """`new_digest` is of a key that the VM has just published; `minion_id`, one to give it."""
        keys, minion_id = self._keys_of(vm), minion_id or vm.minion_id
        digests = {new_digest, *(key.digest for key in keys)} - {None}
        self.fetch({minion_id}, digests)
        namesakes = self._precedents.by_minion_id[minion_id]
        copies = {digest: self._precedents.by_digest[digest] for digest in digests}
        if self._former_names is None:
            self._former_names = renames.former_names(self.db)
            self._paused = {(p.project, p.source) for p in self.db.session.scalars(select(Pause))}
        names = (vm.source, *self._former_names[vm.source])
        source = self.db.settings.source(vm.source)
        return Case(
            now=self.db.now,
            ref=vm.ref,
            keys=keys,
            minion_id=minion_id,
            service_account=vm.service_account,
            source_name=vm.source,
            source=source if source and source.project == vm.project else None,
            former_source_names=names[1:],
            group=vm.group,
            labels=vm.labels,
            paused=any((vm.project, name) in self._paused for name in names),
            proof_demanded=vm.proof_demanded,
            selected=vm.selected,
            gone=vm.gone_at is not None,
            flag=vm.key_flag,
            namesakes=namesakes.keys,
            copies={digest: group.keys for digest, group in copies.items()},
            last_decision=max(group.last_decision for group in (namesakes, *copies.values())),
            bans={digest: ban for digest in digests if (ban := self._bans[digest])},
        )

    def apply(self, vm: Instance, case: Case, audit: rows.Audit | None = None) -> None:
        """Make a VM's keys and their bans as a rule has returned them."""
        tx = self.db if isinstance(self.db, Transaction) else None
        old = {key.fingerprint: key for key in self._keys_of(vm)}
        self._keys[vm.ref] = case.keys
        for dropped in sorted(old.keys() - {key.fingerprint for key in case.keys}):
            self.changes.note(identity(vm), old[dropped], None, side_effect=True)
            if tx:
                del vm.keys[dropped]
                tx.session.flush()  # it may have been the pinned key
        # The old key is revoked before the new one is approved, which is the order masters need.
        for key in sorted(case.keys, key=lambda key: key.pinned):
            if key != (was := old.get(key.fingerprint)):
                self._note(vm, was, key, audit)
                if tx:
                    rows.store_key(tx, vm, was, key, audit)
        for digest, ban in case.bans.items():
            if audit and ban != self._bans[digest]:
                self._bans[digest] = ban
                self._banned_digests.add(digest)
                self._settled.clear()
                if tx:
                    rows.store_ban(tx, vm, ban, audit)
        if trust.depends_on_other_vms(case):
            self._settled.discard(vm.ref)
        elif any(key != old.get(key.fingerprint) for key in case.keys):
            self._settled.add(vm.ref)
        if tx:
            rows.store_vm(tx, vm, case, audit.actor if audit else None)

    def review(self, refs: Sequence[str]) -> None:
        vms = self.load(refs)
        for vm in filter(None, map(vms.get, refs)):
            self.apply(vm, trust.review(self.case(vm)))

    def review_affected(self, first: Sequence[str] = (), room: float = math.inf) -> Sequence[str]:
        """Review the other VMs that the decisions so far affect, and those that they affect.

        Returns those for which there was no room. An action reviews what fits in its own commit,
        or a poller could get to those VMs sooner, and leave them out of the action's result.
        """
        refs = first or self._take_affected(self.db)
        while 0 < len(refs) <= room:
            for some in queries.chunks(refs):
                self.review(some)
            room, refs = room - len(refs), self._take_affected(self.db)
        return refs

    async def review_affected_in_steps(self, runtime: Runtime, first: Sequence[str] = ()) -> None:
        """The same in short transactions. If it is cut short, each VM's next read finishes it."""

        def review(tx: Transaction, refs: Sequence[str]) -> None:
            self.begin(tx)
            self.review(refs)

        while refs := first or await runtime.read(self._take_affected):
            first = ()
            for some in queries.chunks(refs, AT_ONCE):
                await runtime.write(review, some)

    def _keys_of(self, vm: Instance) -> tuple[Key, ...]:
        if vm.ref not in self._keys:
            self._keys[vm.ref] = tuple(rows.as_key(vm.keys[each]) for each in sorted(vm.keys))
        return self._keys[vm.ref]

    def fetch(self, minion_ids: set[str], digests: set[str | None]) -> None:
        self._precedents.load(self.db, minion_ids, digests)
        if unknown := {digest for digest in digests if digest not in self._bans}:
            self._bans |= dict.fromkeys(unknown) | rows.load_bans(self.db, unknown)

    def _note(self, vm: Instance, was: Key | None, key: Key, audit: rows.Audit | None) -> None:
        named = audit is not None and audit.fingerprint == key.fingerprint
        unattended = key.state is KeyState.APPROVED and key.decided_by is None
        self.changes.note(identity(vm), was, key, side_effect=unattended or not named)
        self._precedents.update(key)
        if key.approved_at and rows.needs_event(was, key):
            self._minion_ids.add(key.minion_id)
            if key.state is KeyState.APPROVED:
                self._approved_digests.add(key.digest)

    def _take_affected(self, db: Snapshot) -> list[str]:
        key = tables.Key
        waiting = Instance.gone_at.is_(None) & (key.state != KeyState.APPROVED)
        conditions = [
            *(waiting & key.minion_id.in_(some) for some in _take(self._minion_ids)),
            *(waiting & key.digest.in_(some) for some in _take(self._approved_digests)),
            *(key.digest.in_(some) for some in _take(self._banned_digests)),
        ]
        return [ref for ref in vms_with_a_key(db, *conditions) if ref not in self._settled]


def vms_with_a_key(db: Snapshot, *any_of: ColumnElement[bool]) -> list[str]:
    """Oldest key first: of several VMs that want one minion id, the first to publish gets it."""
    query = select(tables.Key.first_seen_at, tables.Key.ref).join(Instance)
    found = sorted(row for each in any_of for row in db.session.execute(query.where(each)))
    return list(dict.fromkeys(ref for _, ref in found))


def _take(pending: set[str] | set[str | None]) -> Iterable[Sequence[str | None]]:
    taken = list(pending)
    pending.clear()
    return queries.chunks(taken)
