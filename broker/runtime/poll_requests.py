"""Refresh requests and open waits, saved in a table for the replica that polls the project.

Any replica takes a request, but only one polls each project. That one writes back what it has
learnt since the request reached it. So a wait knows that a fact is fresh, without comparing clocks.
"""

import sys
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from sqlalchemy import select

from broker.model import Fault
from broker.store import tables
from broker.store.transaction import Snapshot, Transaction


class Question(NamedTuple):
    # One VM, by name or instance id. Both are empty for a fleet.
    zone: str = ""
    handle: str = ""
    # Whether to read its attributes, and not only to look it up.
    read: bool = True
    # False for a refresh request, which is served once and needs no answer.
    waiting: bool = True
    # The refs of the members that a replica's fleet waits still lack. They are read sooner.
    lacking: Sequence[str] = ()
    # A fleet wait's `InstanceFilter`. Each new round has Compute confirm the VMs that it matches.
    fleet: Mapping[str, Any] | None = None
    round: int = 0
    # Whether a refresh request comes from the VM's minion trying to sign in.
    signing_in: bool = False


class Answer(NamedTuple):
    # The instance id that Compute showed, or "" for no such VM. None until it has been asked.
    found: str | None = None
    selected: bool = False
    # The instance id whose attributes have been read, and stored if they had changed.
    read: str | None = None
    fault: Fault | None = None
    # The last round that was finished, and the refs of the members that Compute did not confirm.
    round: int = 0
    unconfirmed: Sequence[str] = ()


class PollRequest(NamedTuple):
    id: str
    project: str
    question: Question
    seconds: float
    answer: Answer = Answer()


def post(tx: Transaction, requests: Sequence[PollRequest]) -> list[None]:
    """Open or update requests. One with no time left is withdrawn."""
    latest = {request.id: request for request in requests}
    rows = _rows(tx, list(latest))
    for request in latest.values():
        row = rows.get(request.id)
        if request.seconds > 0:
            row = row or tables.PollRequest(id=request.id, project=request.project, answer={})
            row.question = request.question._asdict()
            row.expires_at = tx.now + timedelta(seconds=request.seconds)
            tx.session.add(row)
        elif row:
            tx.session.delete(row)
    return [None] * len(requests)


def answer(tx: Transaction, answers: Mapping[str, Answer]) -> None:
    for request_id, row in _rows(tx, list(answers)).items():
        fault = answers[request_id].fault
        row.answer = {**answers[request_id]._asdict(), "fault": fault and list(fault)}


def load(
    db: Snapshot, *, ids: Sequence[str] | None = None, project: str | None = None
) -> dict[str, PollRequest]:
    query = select(tables.PollRequest.__table__).where(tables.PollRequest.expires_at > db.now)
    if ids is not None and len(ids) <= 10_000:  # past that, the list costs more than it saves
        query = query.where(tables.PollRequest.id.in_(ids))
    if project is not None:
        query = query.where(tables.PollRequest.project == project)
    requests = {}
    for row in db.connection.execute(query):
        fault = row.answer.get("fault")
        # Many waits can name the same members.
        unconfirmed = tuple(map(sys.intern, row.answer.get("unconfirmed", ())))
        requests[row.id] = PollRequest(
            row.id,
            row.project,
            Question(**row.question),
            (row.expires_at - db.now).total_seconds(),
            Answer(**{**row.answer, "fault": fault and Fault(*fault), "unconfirmed": unconfirmed}),
        )
    return requests


def _rows(tx: Transaction, ids: Sequence[str]) -> dict[str, tables.PollRequest]:
    rows = tx.session.scalars(select(tables.PollRequest).where(tables.PollRequest.id.in_(ids)))
    return {row.id: row for row in rows}
