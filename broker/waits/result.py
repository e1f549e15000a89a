"""What a wait answers. The same state always gives the same bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from pydantic import Field
from sqlalchemy import select

from broker.errors import Problem
from broker.instances import views
from broker.runtime import queries
from broker.store.tables import Instance
from broker.store.transaction import Snapshot
from broker.waits import targets
from broker.waits.lacks import Lack
from broker.waits.members import Member
from broker.waits.request import WaitRequest

NAMED_IN_DETAIL = 10

_FACTS = (
    Instance.internal_ip,
    Instance.external_ip,
    Instance.labels,
    Instance.group,
    Instance.template,
)

Value = Annotated[targets.Value, Field(examples=["Hello world"])]


class ReadyInstance(views.Identity):
    value: Value
    guest_attributes: NotRequired[views.GuestAttributes]
    internal_ip: NotRequired[str | None]
    external_ip: NotRequired[str | None]
    labels: NotRequired[dict[str, str]]
    group: NotRequired[str | None]
    template: NotRequired[str | None]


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
        summary = f"The time ran out waiting for {request.what}. {self.summary}"
        return naming_each(408, "timeout", summary, self.lacking)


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
    if "facts" in request.include:
        for row in queries.rows_for(db, select(Instance.ref, *_FACTS), Instance.ref, list(shown)):
            facts = row._asdict()
            shown[facts.pop("ref")].update(facts)
    if "attributes" in request.include:
        for ref, attributes in targets.attributes_of(db, list(shown)).items():
            shown[ref]["guest_attributes"] = attributes
    return {"ready": True, "instances": list(shown.values())}


def naming_each(status: int, code: str, summary: str, lacking: Sequence[Lack]) -> Problem:
    named = [f"{lack.vm.name}: {lack.detail}" for lack in lacking[:NAMED_IN_DETAIL]]
    if more := len(lacking) - len(named):
        named.append(f"And {more} more.")
    pending = [
        {**views.identity(lack.vm), "code": lack.code, "detail": lack.detail} for lack in lacking
    ]
    return Problem(status, code, " ".join([summary.strip(), *named]), pending=pending)
