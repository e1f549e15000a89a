"""Looks up one VM by its name or id (its handle), to learn what it is now or that it is gone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from broker.model import instance_ref
from broker.pollers.budget import Priority
from broker.pollers.calls import Calls
from broker.pollers.clock import clock
from broker.pollers.compute import ComputeError
from broker.pollers.known_vms import KnownVms
from broker.pollers.open_requests import OpenRequests


@dataclass
class Lookups:
    calls: Calls
    vms: KnownVms
    requests: OpenRequests
    minute: float
    list_soon: Callable[[], None]

    def known(self, zone: str, handle: str) -> list[str]:
        """The refs of the known VMs that a handle may mean. The newest is last."""
        ref = instance_ref(self.calls.project, zone, handle)
        return [ref] if ref in self.vms.by_ref else [vm.ref for vm in self.vms.named(zone, handle)]

    def schedule(self, zone: str, handle: str, priority: Priority, due: float) -> None:
        call = partial(self.make, zone, handle)
        self.calls.queue(zone).advance((zone, handle), zone, priority, due, call)

    def cancel_unless_requested(self, zone: str, handle: str) -> None:
        if not self.requests.about(zone, handle):
            self.calls.queue(zone).cancel((zone, handle))

    async def make(self, zone: str, handle: str, priority: Priority) -> bool:
        """Returns whether Compute answered."""
        requests, began = self.requests, clock()
        try:
            facts = await self.calls.get(zone, handle)
        except ComputeError as error:
            requests.tell(requests.about(zone, handle), began, fault=error.fault)
            again = Priority.KEYLESS if self.known(zone, handle) else Priority.UNKNOWN
            self._repeat_if_awaited(zone, handle, again, self.minute / 30)
            return False

        if facts:
            await self.vms.saw(facts, began, direct=True)
        else:
            if (ref := instance_ref(self.calls.project, zone, handle)) in self.vms.unlisted:
                await self.vms.found_gone(ref, began)
            requests.tell(requests.about(zone, handle), began, found="", selected=False)
            self._repeat_if_awaited(zone, handle, Priority.UNKNOWN, self.minute / 6)
        found = facts and instance_ref(facts.project, zone, facts.instance_id)
        if any(ref != found for ref in self.known(zone, handle)):
            self.list_soon()  # a known VM seems gone, but a listing must agree
        return True

    def _repeat_if_awaited(self, zone: str, handle: str, priority: Priority, pause: float) -> None:
        if any(request.question.waiting for request in self.requests.about(zone, handle)):
            self.schedule(zone, handle, priority, clock() + pause)
