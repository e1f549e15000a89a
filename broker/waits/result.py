"""What a wait answers. The same state always gives the same bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from broker.errors import Problem
from broker.instances import listing, views
from broker.store.transaction import Snapshot
from broker.waits import targets
from broker.waits.lacks import Lack
from broker.waits.members import Member
from broker.waits.request import WaitRequest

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
    # Only Compute's word on which VMs exist is missing.
    confirming: bool = False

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


def ready(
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
