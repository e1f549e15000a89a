"""Decides from one snapshot whether a wait is over. The same state always gives the same bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from broker.auth.tokens import OWNER
from broker.errors import Problem
from broker.instances import listing, views
from broker.runtime.poll_requests import Answer, Question
from broker.store.tables import Instance
from broker.store.transaction import Snapshot
from broker.waits import lacks, members, targets
from broker.waits.lacks import Lack
from broker.waits.members import Member
from broker.waits.request import WaitRequest

# More than the poller could read in minutes. As these become ready, others take their place.
MAX_LACKING = 2000
NAMED_IN_DETAIL = 10

Value = Annotated[targets.Value, Field(examples=["Hello world"])]


class ReadyInstance(views.Identity):
    value: Value
    guest_attributes: NotRequired[views.GuestAttributes]


class BriefInstance(TypedDict):
    name: str
    value: Value


class Ready(TypedDict):
    ready: Literal[True]
    instances: list[ReadyInstance | BriefInstance]
    value: NotRequired[Value]


@dataclass(frozen=True, slots=True)
class Pending:
    lacking: list[Lack]
    summary: str
    question: Question

    def timed_out(self, request: WaitRequest) -> Problem:
        named = [f"{lack.vm.name}: {lack.detail}" for lack in self.lacking[:NAMED_IN_DETAIL]]
        if more := len(self.lacking) - len(named):
            named.append(f"And {more} more.")
        pending = [
            {**views.identity(lack.vm), "code": lack.code, "detail": lack.detail}
            for lack in self.lacking
        ]
        parts = [f"The time ran out waiting for {request.what}.", self.summary, *named]
        return Problem(408, "timeout", " ".join(filter(None, parts)), pending=pending)


# A `Problem` says that waiting can't help.
Result = Ready | Pending | Problem


def judge_each(db: Snapshot, waits: Sequence[tuple[WaitRequest, Answer]]) -> list[Result]:
    results = {wait: _judge(db, *wait) for wait in set(waits)}
    return [results[wait] for wait in waits]


def _judge(db: Snapshot, request: WaitRequest, answer: Answer) -> Result:
    if request.count is None:
        result = _judge_one(db, request, answer)
    else:
        result = _judge_fleet(db, request, request.count)
    if isinstance(result, Pending) and answer.fault and answer.fault.lasting:
        return Problem(424, "source_failing", answer.fault.detail)
    return result


def _judge_one(db: Snapshot, request: WaitRequest, answer: Answer) -> Result:
    vm = _the_vm(db, request, answer)
    if request.instance_id and (vm.gone_at if vm else answer.found == ""):
        detail = f"{request.name} with the instance id {request.instance_id} no longer exists."
        return Problem(410, "instance_gone", detail)
    values = request.target.values(db, [vm]) if vm else {}
    if vm and values and (request.instance_id or answer.found or request.timeout == 0):
        return {**_ready(db, request, [vm], values), "value": values[vm.ref]}
    if answer.found and not answer.selected:
        detail = f"No source selects {request.name}. Give it a source's labels; see `broker why`."
        return Problem(424, "not_selected", detail)

    question = Question(request.zone or "", request.handle, read=not values)
    trouble = answer.fault.detail if answer.fault else ""
    if vm is None:
        missing = "Compute has no VM" if answer.found == "" else "The broker has not yet seen a VM"
        summary = f"{missing} called {request.name} in {request.project}/{request.zone}. {trouble}"
        return Pending([], summary.strip(), question)
    unconfirmed = Lack(vm, "unconfirmed", "Compute has not yet confirmed which VM has this name.")
    [lack] = [unconfirmed] if values else lacks.explain(db, request, [vm])
    if lack.hopeless and answer.found == answer.read == vm.instance_id:
        return Problem(424, lack.code, f"{vm.name}: {lack.detail}")
    return Pending([lack], trouble if trouble != vm.read_fault else "", question)


def _the_vm(db: Snapshot, request: WaitRequest, answer: Answer) -> Member | None:
    """The one with the id asked for, or the one that Compute showed, or the newest of the name."""
    if request.instance_id:
        query = members.ALL.where(Instance.ref == request.ref(request.instance_id))
    else:
        query = request.selector.narrow(members.ALL, OWNER)
    found = members.load(db, query)
    if not request.instance_id and answer.found is not None:
        found = [vm for vm in found if vm.instance_id == answer.found]
    return max(found, key=lambda vm: vm.created_at, default=None)


def _judge_fleet(db: Snapshot, request: WaitRequest, count: int) -> Ready | Pending:
    matching = members.load(db, request.selector.narrow(members.ALL, OWNER))
    # Until its deletion is confirmed, a VM can share its name with its successor, who comes last.
    by_age = sorted(matching, key=lambda vm: (vm.zone, vm.name, vm.created_at))
    fleet = [vm for vm in {(vm.zone, vm.name): vm for vm in by_age}.values() if vm.selected]
    values = request.target.values(db, fleet)
    if len(values) >= count:
        return _ready(db, request, [vm for vm in fleet if vm.ref in values], values)
    lacking = [vm for vm in fleet if vm.ref not in values]
    summary = f"{len(values)} of the {count} VMs wanted are ready; {len(fleet)} match."
    question = Question(lacking=[vm.ref for vm in lacking[:MAX_LACKING]])
    return Pending(lacks.explain(db, request, lacking), summary, question)


def _ready(
    db: Snapshot, request: WaitRequest, vms: Sequence[Member], values: Mapping[str, Value]
) -> Ready:
    shown: dict[str, Any] = {
        vm.ref: {
            **({"name": vm.name} if request.brief else views.identity(vm)),
            "value": values[vm.ref],
        }
        for vm in vms
    }
    if request.include:
        for ref, attributes in listing.attributes(db, list(shown)).items():
            shown[ref]["guest_attributes"] = attributes
    return {"ready": True, "instances": list(shown.values())}
