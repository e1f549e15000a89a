"""Looks up many VMs in one call, by a listing of just their names.

That spends nothing from their regions' budgets. It is a short cut: whoever uses it has another way
for when it fails, and it never shows that a VM is gone.
"""

import asyncio
import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from broker.model import instance_ref
from broker.pollers.budget import Priority
from broker.pollers.calls import Calls
from broker.pollers.clock import clock
from broker.pollers.compute import ComputeError
from broker.pollers.known_vms import KnownVms

MAX_FILTER_LENGTH = 2000
MOST_A_MINUTE = 120
# Google has a fixed quota, 750,000 a minute, for the VMs that filters discard.
DISCARDED_A_MINUTE = 300_000


class _Wanted(NamedTuple):
    name: str
    since: float
    urgent: bool


@dataclass
class BatchLookups:
    calls: Calls
    vms: KnownVms
    minute: float
    # Both are by ref.
    _waiting: dict[str, _Wanted] = field(default_factory=dict)
    _under_way: dict[str, _Wanted] = field(default_factory=dict)
    _added: asyncio.Event = field(default_factory=asyncio.Event)

    def __contains__(self, ref: str) -> bool:
        return ref in self._waiting or ref in self._under_way

    def add(self, ref: str, name: str, *, urgent: bool) -> None:
        self._waiting[ref] = _Wanted(name, clock(), urgent)
        self._added.set()

    async def run(self) -> None:
        paced_until = -math.inf
        while True:
            await self._added.wait()
            await asyncio.sleep(max(0, paced_until - clock()))
            self._under_way = self._take()
            if not self._waiting:
                self._added.clear()
            if self._under_way:
                share = max(1 / MOST_A_MINUTE, len(self.vms.by_ref) / DISCARDED_A_MINUTE)
                # After a pause, a tenth of a minute's worth may go at once.
                paced_until = max(paced_until, clock() - self.minute / 10) + share * self.minute
                with suppress(ComputeError):
                    await self._list()
                self._under_way = {}

    def _take(self) -> dict[str, _Wanted]:
        """As many as fit one filter, of those that no other call has described meanwhile."""
        batch, length = {}, 0
        for ref, wanted in sorted(self._waiting.items(), key=lambda each: not each[1].urgent):
            if self.vms.described_at.get(ref, -math.inf) < wanted.since:
                length += len(wanted.name) + 1
                if length > MAX_FILTER_LENGTH:
                    break
                batch[ref] = wanted
            del self._waiting[ref]
        return batch

    async def _list(self) -> None:
        names, began = "|".join(sorted({vm.name for vm in self._under_way.values()})), clock()
        pages = self.calls.pages({}, Priority.KEYLESS, detailed=True, names=names, vital=False)
        async for page in pages:
            found = {instance_ref(vm.project, vm.zone, vm.instance_id): vm for vm in page.facts}
            # A listing can lag, so it must not put off the check of a VM that may be gone.
            refs = [ref for ref in found if ref in self._under_way and ref not in self.vms.unlisted]
            await asyncio.gather(*(self.vms.saw(found[ref], began, direct=False) for ref in refs))
