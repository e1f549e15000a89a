"""Decides from failed calls whether the whole project is failing, and records it when it is.

One bad VM, one bad zone or one bad moment doesn't make a project fail.
"""

from collections import Counter
from dataclasses import dataclass, field

import structlog

from broker.instances import source_health
from broker.model import Fault
from broker.pollers import faults
from broker.pollers.open_requests import OpenRequests
from broker.runtime.jobs import HeldLease

# How many different VMs, or tries at a listing, must fail.
FAILURES_NEEDED = 3

log = structlog.get_logger()


@dataclass
class Health:
    lease: HeldLease
    project: str
    requests: OpenRequests
    vms_by_zone: Counter[str]
    # These three are by the name of the call, and cover the time since it last worked.
    faults: dict[str, Fault] = field(default_factory=dict)
    _failed_subjects: dict[str, set[object]] = field(default_factory=dict)
    _failed_zones: dict[str, set[str]] = field(default_factory=dict)

    async def succeeded(self, call: str) -> None:
        self._failed_subjects.pop(call, None)
        self._failed_zones.pop(call, None)
        if self.faults.pop(call, None):
            await self._record()

    async def failed(self, call: str, fault: Fault, zone: str, about: object, began: float) -> None:
        """`about` stands for the VM that was called about, or for one try at a listing."""
        if self._fails_project(call, fault, zone, about) and not self._is_known(call, fault):
            self.faults[call] = fault
            await self._record()
        if fault.lasting and self._is_known(call, fault):
            self.requests.tell(self.requests, began, fault=fault)

    def _fails_project(self, call: str, fault: Fault, zone: str, about: object) -> bool:
        listing, vms = call == "list", self.vms_by_zone
        if not listing and (not vms[zone] or fault.code in (faults.INVALID, faults.QUOTA)):
            return False
        subjects = self._failed_subjects.setdefault(call, set())
        if len(subjects) < FAILURES_NEEDED:
            subjects.add(about)
        self._failed_zones.setdefault(call, set()).add(zone)
        if fault.lasting:
            return listing or len(subjects) >= min(FAILURES_NEEDED, vms.total())
        everywhere = listing or self._failed_zones[call] >= set(+vms)
        return everywhere and len(subjects) >= FAILURES_NEEDED

    def _is_known(self, call: str, fault: Fault) -> bool:
        return call in self.faults and self.faults[call].code == fault.code

    async def _record(self) -> None:
        details = [fault.detail for fault in self.faults.values()]
        message = "project failing" if details else "project recovered"
        log.warning(message, project=self.project, faults=details)
        await self.lease.write(source_health.record_faults, self.project, dict(self.faults))
