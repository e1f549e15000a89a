"""Whether a wait is over, and what to say. Pure: the same state always gives the same bytes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, NotRequired, cast

from pydantic import Field
from typing_extensions import TypedDict

from broker.errors import Problem
from broker.instances import views, why
from broker.keys.reasons import Reason, explain_reasons
from broker.model import STATUS_ATTRIBUTE, STOPPED, Flag, has_failed
from broker.runtime.poll_requests import Answer, Question
from broker.waits.members import Member
from broker.waits.request import WaitRequest

# More than the poller could read in minutes. As these become ready, others take their place.
MAX_LACKING = 2000
NAMED_IN_DETAIL = 10

_WITHHELD = {
    Flag.OVERSIZED: "its attributes are too many, too large or not text, "
    "so only its key and status are kept up to date.",
    Flag.PRIVATE_KEY: "a value that holds a private key was withheld, and may be this one.",
    Flag.INVALID_NAME: "a value with an unprintable or overlong name was withheld, "
    "and may be this one.",
}

Value = Annotated[str | dict[str, str], Field(examples=["Hello world"])]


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


class Lack(NamedTuple):
    code: str
    detail: str
    hopeless: bool = False


@dataclass(frozen=True, slots=True)
class Pending:
    request: WaitRequest
    lacking: list[tuple[Member, Lack]]
    summary: str
    question: Question

    def timed_out(self) -> Problem:
        named = [f"{vm.name}: {lack.detail}" for vm, lack in self.lacking[:NAMED_IN_DETAIL]]
        if more := len(self.lacking) - len(named):
            named.append(f"And {more} more.")
        pending = [
            {**_identity(self.request, vm), "code": lack.code, "detail": lack.detail}
            for vm, lack in self.lacking
        ]
        parts = [f"The time ran out waiting for {self.request.what}.", self.summary, *named]
        return Problem(408, "timeout", " ".join(filter(None, parts)), pending=pending)


def judge(
    request: WaitRequest, members: Mapping[str, Member], answer: Answer, *, from_memory: bool
) -> Ready | Pending:
    """Raises a `Problem` if waiting can't help."""
    if request.count is None:
        result = _judge_one(request, members, answer, from_memory)
    else:
        result = _judge_fleet(request, request.count, members.values())
    if isinstance(result, Pending) and answer.fault and answer.fault.lasting:
        raise Problem(424, "source_failing", answer.fault.detail)
    return result


def _judge_one(
    request: WaitRequest, members: Mapping[str, Member], answer: Answer, from_memory: bool
) -> Ready | Pending:
    instance_id = request.instance_id or answer.found
    if instance_id is None:
        vm = max(members.values(), key=lambda member: member.created_at, default=None)
    else:
        vm = members.get(request.ref(instance_id))

    if request.instance_id and (vm.gone_at if vm else answer.found == ""):
        detail = f"{request.name} with the instance id {request.instance_id} no longer exists."
        raise Problem(410, "instance_gone", detail)
    if vm and vm.value is not None and (instance_id or from_memory):
        return {"ready": True, "instances": [_ready(request, vm)], "value": vm.value}
    if answer.found and not answer.selected:
        detail = f"No source selects {request.name}. Give it a source's labels; see `broker why`."
        raise Problem(424, "not_selected", detail)

    question = Question(request.zone or "", request.handle, read=vm is None or vm.value is None)
    trouble = answer.fault.detail if answer.fault else ""
    if vm is None:
        missing = "Compute has no VM" if answer.found == "" else "The broker has not yet seen a VM"
        summary = f"{missing} called {request.name} in {request.project}/{request.zone}. {trouble}"
        return Pending(request, [], summary.strip(), question)
    lack = _lack(request, vm)
    if lack.hopeless and answer.found == answer.read == vm.instance_id:
        raise Problem(424, lack.code, f"{vm.name}: {lack.detail}")
    return Pending(request, [(vm, lack)], trouble if trouble != vm.read_fault else "", question)


def _judge_fleet(request: WaitRequest, count: int, members: Iterable[Member]) -> Ready | Pending:
    # Until its deletion is confirmed, a VM can share its name with its successor, who comes last.
    by_age = sorted(members, key=lambda vm: (vm.zone, vm.name, vm.created_at))
    fleet = [vm for vm in {(vm.zone, vm.name): vm for vm in by_age}.values() if vm.selected]
    ready = [vm for vm in fleet if vm.value is not None]
    if len(ready) >= count:
        return {"ready": True, "instances": [_ready(request, vm) for vm in ready]}
    lacking = [(vm, _lack(request, vm)) for vm in fleet if vm.value is None]
    summary = f"{len(ready)} of the {count} VMs wanted are ready; {len(fleet)} match."
    question = Question(lacking=[vm.ref for vm, _ in lacking[:MAX_LACKING]])
    return Pending(request, lacking, summary, question)


def _lack(request: WaitRequest, vm: Member) -> Lack:
    if vm.value is not None:
        return Lack("unconfirmed", "Compute has not yet confirmed which VM has this name.")
    if not vm.selected:
        return Lack("not_selected", "No source selects it any more.", hopeless=True)
    if has_failed(vm.guest_status):
        return Lack("guest_failed", f"It reports: {vm.guest_status}", hopeless=True)
    if vm.attributes_enabled is False:
        fix = why.enable_attributes_command(request.project, vm.zone, vm.name)
        return Lack("attributes_disabled", f"Guest attributes are off. Run: {fix}", hopeless=True)
    if vm.status in STOPPED:
        return _lack_when_stopped(request, vm)
    if vm.keys:
        key = max(vm.keys, key=why.relevance)
        # Both of these pass by themselves once the deletion of a predecessor is confirmed.
        passing = set(key.reasons) - {Reason.DUPLICATE_KEY} == {Reason.ID_TAKEN}
        reasons = f" ({', '.join(key.reasons)})" if key.reasons else ""
        detail = f"Its key is {key.state}{reasons}. {explain_reasons(key.reasons)}".strip()
        return Lack("key_held", f"{detail} See `broker why {vm.name}`.", hopeless=not passing)
    if vm.read_fault:
        return Lack("unreadable", f"It can't be read. {vm.read_fault}")
    if withheld := _withheld(request, vm):
        return withheld
    what = {"key": "a key", "ready": "bootstrap/status as ready"}.get(request.what, request.what)
    wanted = "" if request.equals is None else " with the value asked for"
    return Lack("not_published", f"It is {vm.status}, and has not published {what}{wanted}.")


def _lack_when_stopped(request: WaitRequest, vm: Member) -> Lack:
    if vm.read_at and vm.read_at >= vm.status_since:
        withheld = _withheld(request, vm)
        cause = f" {withheld.detail}" if withheld else ""
        return Lack("stopped", f"It is {vm.status}. Start it.{cause}", hopeless=True)
    # It may have published just before it stopped.
    if vm.read_fault:
        return Lack("unreadable", f"It is {vm.status}, and can't be read. {vm.read_fault}")
    return Lack("stopped", f"It is {vm.status}, and has not been read since it stopped.")


def _withheld(request: WaitRequest, vm: Member) -> Lack | None:
    """Why the broker may lack an attribute that the guest did publish."""
    if request.what not in ("key", "ready", STATUS_ATTRIBUTE):
        for flag, cause in _WITHHELD.items():
            if flag in vm.read_flags:
                return Lack(flag, f"It is flagged {flag}: {cause}")
    return None


def _identity(request: WaitRequest, vm: Member) -> views.Identity:
    return {
        "project": request.project,
        "zone": vm.zone,
        "name": vm.name,
        "instance_id": vm.instance_id,
        "minion_id": vm.minion_id,
    }


def _ready(request: WaitRequest, vm: Member) -> ReadyInstance | BriefInstance:
    if request.brief:
        return cast(BriefInstance, {"name": vm.name, "value": vm.value})
    ready = cast(ReadyInstance, {**_identity(request, vm), "value": vm.value})
    if vm.attributes is not None:
        ready["guest_attributes"] = vm.attributes
    return ready
