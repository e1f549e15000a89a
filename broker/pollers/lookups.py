"""Asks Compute about one VM: what it is now, or whether it is gone."""

from functools import partial

from broker.model import instance_ref
from broker.pollers.budget import Tier
from broker.pollers.clock import clock
from broker.pollers.compute import ComputeError
from broker.pollers.context import Context
from broker.pollers.known_vms import KnownVms


class Lookups:
    def __init__(self, context: Context, roster: KnownVms) -> None:
        self._context = context
        self._demand = context.demand
        self._roster = roster

    def schedule(self, zone: str, handle: str, tier: Tier, due: float) -> None:
        self._context.lane(zone).advance(
            (zone, handle), zone, tier, due, partial(self.make, zone, handle)
        )

    async def make(self, zone: str, handle: str, tier: Tier) -> bool:
        """Returns whether Compute answered."""
        context, began = self._context, clock()
        ref = instance_ref(context.project, zone, handle)
        reply = context.compute.get(context.project, zone, handle)
        try:
            facts = await context.watch("get", zone, ref, reply)
        except ComputeError as error:
            self._demand.tell(self._demand.about(zone, handle), began, fault=error.fault)
            self._look_again_if_awaited(zone, handle, Tier.KEYLESS, context.minute / 30)
            return False

        if facts:
            await self._roster.saw([facts], began, direct=True)
        elif ref in self._roster.unlisted:
            await self._roster.found_gone(ref, began)
        if facts is None:
            self._demand.tell(self._demand.about(zone, handle), began, found="", selected=False)
            self._look_again_if_awaited(zone, handle, Tier.LACKING, context.minute / 6)
        expected = (
            [self._roster.by_ref[ref]]
            if ref in self._roster.by_ref
            else self._roster.named(zone, handle)
        )
        if any(facts is None or facts.instance_id != target.vm.instance_id for target in expected):
            context.listing_due.set()  # one that we know seems gone, and only a listing can say so
        return True

    def _look_again_if_awaited(self, zone: str, handle: str, tier: Tier, pause: float) -> None:
        if any(ask.question.waiting for ask in self._demand.about(zone, handle)):
            self.schedule(zone, handle, tier, clock() + pause)
