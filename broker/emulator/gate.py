"""What every call passes through: the log, latency, injected faults and quotas."""

import asyncio
import contextlib
import itertools
import re
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from broker.emulator import errors
from broker.emulator.cloud import Cloud, Project
from broker.emulator.errors import Refusal
from broker.emulator.instance import Instance, project_number, region_of
from broker.emulator.specs import ZONE_PATTERN, Call, CallQuery, Fault

CALLS_KEPT = 200_000
# Under this key, a request's ASGI scope holds a function that cuts its connection.
ABORT = "emulator.abort"

LEGACY_METRICS = {
    "aggregatedList": "Heavy-weight read requests",
    "list": "List requests",
    "get": "Read requests",
    "other": "Read requests",
}
WRITES = ("insert", "delete", "update")


@dataclass
class Exchange:
    """A call on its way to a handler, with the faults that only a listing's handler can apply."""

    cloud: Cloud
    request: Request
    call: Call
    body: bytes = b""
    listing_faults: list[Fault] = field(default_factory=list)
    # How much longer than other calls this one takes.
    extra_seconds: float = 0

    @property
    def project(self) -> Project:
        return self.cloud.projects[self.call.project]

    @property
    def zone_path(self) -> str:
        return f"projects/{self.call.project}/zones/{self.call.zone}"

    def instance(self) -> Instance:
        path = self.request.path_params
        return self.cloud.get(path["project"], path["zone"], path["vm"])


@dataclass
class ActiveFault:
    fault: Fault
    hits: int = 0
    cleared: asyncio.Event = field(default_factory=asyncio.Event)

    def matches(self, call: Call) -> bool:
        fault = self.fault
        if self.hits == fault.times or not fault.covers_method(call.method):
            return False
        if _shapes_listing(fault, call):
            return fault.project in (None, call.project) and (
                call.zone is None or fault.zone in (None, call.zone)
            )
        if fault.kind == "empty_listing":
            return False
        if fault.kind == "org_policy" and not fault.method and call.method != "getGuestAttributes":
            return False
        return fault.covers(call.project, call.zone, call.name)

    async def hold(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.cleared.wait(), self.fault.seconds)


def _shapes_listing(fault: Fault, call: Call) -> bool:
    return (fault.kind, call.method) in (
        ("unreachable", "aggregatedList"),
        ("empty_listing", "aggregatedList"),
        ("empty_listing", "list"),
    )


class Gate:
    def __init__(self, cloud: Cloud) -> None:
        self.cloud = cloud
        self._calls: deque[Call] = deque(maxlen=CALLS_KEPT)
        self._faults: dict[int, ActiveFault] = {}
        self._fault_ids = itertools.count(1)
        self._minute = 0
        self._spent: Counter[tuple[str, str | None, str]] = Counter()

    def add_fault(self, fault: Fault) -> int:
        fault_id = next(self._fault_ids)
        self._faults[fault_id] = ActiveFault(fault)
        return fault_id

    def clear_faults(self, only: int | None = None) -> None:
        for fault_id in [each for each in self._faults if only in (None, each)]:
            self._faults.pop(fault_id).cleared.set()

    def calls(self, query: CallQuery) -> list[Call]:
        return [
            call
            for call in self._calls
            if call.time >= query.since
            and query.covers(call.project, call.zone, call.name)
            and query.covers_method(call.method)
        ]

    def endpoint(
        self,
        method: str,
        handle: Callable[[Exchange], Response],
        refuse: Callable[[Refusal], Response],
    ) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            exchange = Exchange(self.cloud, request, self._log(method, request))
            try:
                response = await self._answer(exchange, handle, refuse)
            except ClientDisconnect:
                request.scope[ABORT]()
                await asyncio.sleep(0)  # lets the server see that nobody is left to answer
                exchange.call.status = 0
                return Response()
            exchange.call.status = response.status_code
            return response

        return endpoint

    def _log(self, method: str, request: Request) -> Call:
        project, zone, name = (request.path_params.get(each) for each in ("project", "zone", "vm"))
        if project and zone and name and (instance := self.cloud.find(project, zone, name)):
            name = instance.name
        query = request.scope["query_string"].decode(errors="replace")
        self._calls.append(call := Call(time.time(), method, project or "", zone, name, query))
        return call

    async def _answer(
        self,
        exchange: Exchange,
        handle: Callable[[Exchange], Response],
        refuse: Callable[[Refusal], Response],
    ) -> Response:
        call = exchange.call
        from_guest = call.method.startswith("guest.")
        matching = [active for active in self._faults.values() if active.matches(call)]
        for active in matching:
            active.hits += 1
        exchange.body = await exchange.request.body()
        # Half on the way in and half on the way out, so that an answer can be stale on arrival.
        travel = 0 if from_guest else self.cloud.settings.latency / 2
        try:
            try:
                if not from_guest:
                    self._admit(call)
            finally:
                await asyncio.sleep(travel)
            for active in matching:
                await self._apply_fault(active, exchange)
            response = handle(exchange)
        except Refusal as refusal:
            response = refuse(refusal)
        for active in matching:
            if active.fault.kind == "late_answer":
                await active.hold()
        await asyncio.sleep(travel + exchange.extra_seconds)
        return response

    async def _apply_fault(self, active: ActiveFault, exchange: Exchange) -> None:
        fault, call, settings = active.fault, exchange.call, self.cloud.settings
        if _shapes_listing(fault, call):
            exchange.listing_faults.append(fault)
            return
        match fault.kind:
            case "hang":
                await active.hold()
            case "drop":
                raise ClientDisconnect
            case "error":
                raise Refusal(fault.status, fault.reason, fault.message)
            case "unreachable":
                raise errors.unavailable()
            case "quota":
                raise self._quota_exceeded(call)
            case "no_permission":
                raise Refusal(403, settings.permission_reason, _permission_message(call))
            case "org_policy":
                message = (
                    "Constraint constraints/compute.disableGuestAttributesAccess violated for "
                    f"project {project_number(call.project)}."
                )
                raise Refusal(412, settings.org_policy_reason, message)

    def _admit(self, call: Call) -> None:
        if call.zone and not re.match(ZONE_PATTERN, call.zone):
            raise errors.invalid("zone", call.zone, "Unknown zone.")
        settings = self.cloud.settings
        listing = call.method == "aggregatedList"
        limit = settings.listings_per_minute if listing else settings.calls_per_minute
        if limit is None:
            return
        # Quota comes back all at once, when the clock's minute turns.
        if (minute := int(call.time // 60)) != self._minute:
            self._minute = minute
            self._spent.clear()
        bucket = call.project, call.zone and region_of(call.zone), self._metric(call)
        self._spent[bucket] += 1
        if self._spent[bucket] > limit:
            raise self._quota_exceeded(call)

    def _metric(self, call: Call) -> str:
        settings = self.cloud.settings
        if settings.quota_metrics == "legacy":
            if call.method == "getSerialPortOutput" and settings.serial_quota == "reads":
                return LEGACY_METRICS["get"]
            return LEGACY_METRICS.get(call.method, "Queries")
        return "Writes" if call.method in WRITES else "Reads" if call.zone else "Global reads"

    def _quota_exceeded(self, call: Call) -> Refusal:
        number, domain = project_number(call.project), self.cloud.settings.quota_domain
        return errors.quota_exceeded(self._metric(call), bool(call.zone), number, domain)


def _permission_message(call: Call) -> str:
    verb = {"aggregatedList": "list", "insert": "create"}.get(call.method, call.method)
    resource = f"projects/{call.project}"
    if call.name:
        resource += f"/zones/{call.zone}/instances/{call.name}"
    return f"Required 'compute.instances.{verb}' permission for '{resource}'"
