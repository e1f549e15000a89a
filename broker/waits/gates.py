"""Remembers that a fleet wait has succeeded, for a caller that asks again at every run.

Terraform repeats a wait at each plan, and can't remember its outcome. Without this, a group that
lost one member after a good rollout would fail every later plan.
"""

import hashlib

from sqlalchemy import delete, select

from broker.runtime.runtime import Runtime
from broker.store.tables import Gate
from broker.store.transaction import Snapshot, Transaction
from broker.waits.request import WaitRequest

# For each project. A forgotten gate only makes its wait need the full count again.
KEPT = 10_000

_QUESTION = {"what", "equals", "count", "zone", "label", "group", "template"}


async def has_passed(runtime: Runtime, request: WaitRequest) -> bool:
    passed = await runtime.read(_passed_question, request)
    if passed and passed != _digest(request):
        await runtime.write(_forget, request)  # so a return to the old question is waited for too
    return passed == _digest(request)


def record(tx: Transaction, request: WaitRequest) -> None:
    project = request.project
    tx.session.merge(
        Gate(project=project, id=request.gate, question=_digest(request), passed_at=tx.now)
    )
    newest_first = select(Gate.id).filter_by(project=project).order_by(Gate.passed_at.desc())
    tx.session.execute(
        delete(Gate).filter_by(project=project).where(Gate.id.in_(newest_first.offset(KEPT)))
    )


def _passed_question(db: Snapshot, request: WaitRequest) -> str | None:
    gate = db.session.get(Gate, (request.project, request.gate))
    return gate.question if gate else None


def _forget(tx: Transaction, request: WaitRequest) -> None:
    tx.session.execute(delete(Gate).filter_by(project=request.project, id=request.gate))


def _digest(request: WaitRequest) -> str:
    return hashlib.sha256(request.model_dump_json(include=_QUESTION).encode()).hexdigest()
