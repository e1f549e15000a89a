"""A wait for one VM. It never answers with the value of a deleted VM that had the same name."""

from collections.abc import Sequence

from sqlalchemy import bindparam

from broker.errors import Problem
from broker.runtime.batcher import Batcher
from broker.runtime.poll_requests import Answer, Question
from broker.store.transaction import Snapshot
from broker.waits import lacks, members, result
from broker.waits.lacks import Lack
from broker.waits.members import Member
from broker.waits.request import WaitRequest
from broker.waits.result import Pending, Result
from broker.waits.wait import Wait

_WITH_REF = members.ALL.filter_by(ref=bindparam("ref"))
_NAMED = members.ALL.filter_by(
    project=bindparam("project"), zone=bindparam("zone"), name=bindparam("name"), gone_at=None
)


class VmWait(Wait):
    def __init__(
        self, request: WaitRequest, judging: Batcher[tuple[WaitRequest, Answer], Result]
    ) -> None:
        super().__init__(request)
        self._judging = judging

    async def judge(self) -> Result:
        return await self._judging.submit((self.request, self.answer))

    def question(self, pending: Pending) -> Question:
        return Question(self.request.zone or "", self.request.handle, read=not pending.confirming)


def judge_each(db: Snapshot, waits: Sequence[tuple[WaitRequest, Answer]]) -> list[Result]:
    results = {wait: _judge(db, *wait) for wait in set(waits)}
    return [results[wait] for wait in waits]


def _judge(db: Snapshot, request: WaitRequest, answer: Answer) -> Result:
    vm = _the_vm(db, request, answer)
    if request.instance_id and (vm.gone_at if vm else answer.found == ""):
        detail = f"{request.name} with the instance id {request.instance_id} no longer exists."
        return Problem(410, "instance_gone", detail)
    values = request.target.values(db, [vm]) if vm else {}
    if vm and values and (request.instance_id or answer.found or request.timeout == 0):
        return {**result.ready(db, request, [vm], values), "value": values[vm.ref]}
    if answer.found and not answer.selected:
        detail = f"No source selects {request.name}. Give it a source's labels; see `broker why`."
        return Problem(424, "not_selected", detail)

    trouble = answer.fault.detail if answer.fault else ""
    if vm is None:
        missing = "Compute has no VM" if answer.found == "" else "The broker has not yet seen a VM"
        summary = f"{missing} called {request.name} in {request.project}/{request.zone}. {trouble}"
        return Pending([], summary.strip())
    unconfirmed = Lack(vm, "unconfirmed", "Compute has not yet confirmed which VM has this name.")
    [lack] = [unconfirmed] if values else lacks.explain(db, request, [vm])
    if lack.hopeless and answer.found == answer.read == vm.instance_id:
        return Problem(424, lack.code, f"{vm.name}: {lack.detail}")
    return Pending([lack], trouble if trouble != vm.read_fault else "", confirming=bool(values))


def _the_vm(db: Snapshot, request: WaitRequest, answer: Answer) -> Member | None:
    """The one with the id asked for, or the one that Compute showed, or the newest of the name."""
    if request.instance_id:
        found = members.load(db, _WITH_REF, ref=request.ref(request.instance_id))
    else:
        found = members.load(
            db, _NAMED, project=request.project, zone=request.zone, name=request.name
        )
    if not request.instance_id and answer.found is not None:
        found = [vm for vm in found if vm.instance_id == answer.found]
    return max(found, key=lambda vm: vm.created_at, default=None)
