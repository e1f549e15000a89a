"""A wait for some number of a fleet's VMs.

It answers only with members that Compute has confirmed since it began. Hundreds of these waits can
be open on one large fleet, so none keeps its members, and none looks at them more than it must.
"""

import asyncio
import sys
import time
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple

from broker.auth.tokens import OWNER
from broker.model import RUNNING
from broker.runtime.poll_requests import Question
from broker.runtime.runtime import Runtime
from broker.store.transaction import ChangedVm, Snapshot
from broker.waits import lacks, members, result
from broker.waits.lacking import LackingMembers
from broker.waits.lacks import Lack
from broker.waits.members import Member
from broker.waits.request import WaitRequest
from broker.waits.result import Pending, Result
from broker.waits.wait import Wait

# Between two rounds of confirmation, as a share of Compute's minute.
ROUND_PAUSE = 1 / 30


class _Judged(NamedTuple):
    result: Result
    # The refs of all that match.
    members: Sequence[str] = ()
    lacking: Sequence[str] = ()
    # The result can't differ until at least so many members have changed.
    changes_needed: int = 1


class FleetWait(Wait):
    def __init__(
        self,
        request: WaitRequest,
        runtime: Runtime,
        turns: asyncio.Semaphore,
        lacking: LackingMembers,
    ) -> None:
        super().__init__(request)
        self._runtime = runtime
        self._turns = turns
        self._lacking = lacking
        self._began = runtime.database.clock()
        self._changes = 0
        self._changes_needed = 1
        self._round = 0
        self._next_round_at = 0.0
        # The members when they were last judged, and when the latest round began.
        self._members: Sequence[str] = ()
        self._in_round: Sequence[str] = ()
        self._confirmed: set[str] = set()

    async def judge(self) -> Result:
        async with self._turns:
            if self._in_round and self.answer.round == self._round:
                self._confirmed = set(self._in_round).difference(self.answer.unconfirmed)
                self._in_round = ()
            self._changes, self._changes_needed = 0, sys.maxsize
            judged = await self._runtime.read(_judge, self.request, self._confirmed, self._began)
        self._members, self._changes_needed = judged.members, judged.changes_needed
        if self._changes >= self._changes_needed:
            self.woken.set()
        if self.request.timeout:
            self._lacking.update(self.request.project, self.id, judged.lacking)
        return judged.result

    def question(self, pending: Pending) -> Question:
        if pending.confirming and not self._in_round:
            if (pause := self._next_round_at - time.monotonic()) > 0:
                self.wake_in(pause)
            else:
                self._round, self._in_round = self._round + 1, self._members
                minute = self._runtime.settings.compute.minute
                self._next_round_at = time.monotonic() + minute * ROUND_PAUSE
        fleet = self.request.selector.model_dump(mode="json", exclude_defaults=True)
        return Question(fleet=fleet, round=self._round)

    def vm_changed(self, vm: ChangedVm) -> None:
        if not self.woken.is_set() and self.request.may_include(vm):
            self._changes += 1
            if self._changes >= self._changes_needed:
                self.woken.set()
            else:  # the wait can't end yet, but the poller should soon hear whom it still lacks
                self.wake_in(self._lacking.update_seconds)


def _judge(
    db: Snapshot, request: WaitRequest, confirmed: Collection[str], began: datetime
) -> _Judged:
    fleet, count = _load(db, request), request.count or 0
    counted = [vm for vm in fleet if vm.status == RUNNING or not request.target.means_working]
    values = request.target.values(db, counted)
    having = [vm for vm in fleet if vm.ref in values]
    trusted = {vm.ref for vm in fleet} if request.timeout == 0 else confirmed
    ready = [vm for vm in having if vm.ref in trusted]
    # Even with a count of 0, the answer should have the members that are ready.
    if len(ready) >= count and (trusted or not having):
        return _Judged(result.ready(db, request, ready, values))

    lacking = lacks.explain(db, request, [vm for vm in fleet if vm.ref not in values])
    to_read = _refs([lack.vm for lack in lacking])
    if len(having) >= count:
        detail = "Compute has not confirmed that it still exists."
        lacking += [Lack(vm, "unconfirmed", detail) for vm in having if vm.ref not in trusted]
        pending = Pending(lacking, _summary(ready, count, fleet), confirming=True)
        return _Judged(pending, _refs(fleet), to_read)

    allowed = sys.maxsize if request.max_failed is None else request.max_failed
    failed = [lack for lack in lacking if lack.is_failure]
    certain = [
        f for f in failed if f.vm.ref in trusted and (not request.timeout or _is_fresh(f, began))
    ]
    if len(certain) > allowed:
        summary = f"{len(certain)} of the {len(fleet)} VMs failed, and max_failed is {allowed}."
        return _Judged(result.naming_each(424, "fleet_failed", summary, certain))
    pending = Pending(lacking, _summary(having, count, fleet), confirming=len(failed) > allowed)
    needed = max(1, min(count - len(having), allowed + 1 - len(failed)))
    return _Judged(pending, _refs(fleet) if pending.confirming else (), to_read, needed)


def _is_fresh(failure: Lack, began: datetime) -> bool:
    """What a guest said counts against it only if it still says so: it may have been fixed."""
    read_at = failure.vm.read_at
    return (
        failure.code != "guest_failed"
        or failure.vm.status != RUNNING
        or bool(read_at and read_at >= began)
    )


def _summary(ready: Sequence[Member], count: int, fleet: Sequence[Member]) -> str:
    return f"{len(ready)} of the {count} VMs wanted are ready; {len(fleet)} match."


def _load(db: Snapshot, request: WaitRequest) -> list[Member]:
    matching = members.load(db, request.selector.narrow(members.ALL, OWNER))
    # Until its deletion is confirmed, a VM can share its name with its successor, who comes last.
    by_age = sorted(matching, key=lambda vm: (vm.zone, vm.name, vm.created_at))
    return [vm for vm in {(vm.zone, vm.name): vm for vm in by_age}.values() if vm.selected]


def _refs(vms: Sequence[Member]) -> list[str]:
    return [sys.intern(vm.ref) for vm in vms]  # so that all waits share one copy of each
