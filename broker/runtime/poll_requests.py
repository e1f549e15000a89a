"""Prompts and open waits, as rows: any replica takes the request, but only one polls the project.

The poller writes back what it has learnt *since* the ask reached it. That is how a wait knows
that a fact is fresh, with no clocks to compare.
"""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import delete, select

from broker.model import Fault
from broker.store import tables
from broker.store.transaction import Snapshot, Transaction


class Question(NamedTuple):
    # One VM, by name or instance id. Both are empty for a fleet.
    zone: str = ""
    handle: str = ""
    # Whether to read its attributes, and not only to look it up.
    read: bool = True
    # False for a prompt, which is served once and wants no answer.
    waiting: bool = True
    # The refs of the members that a fleet wait still lacks.
    lacking: Sequence[str] = ()


class Answer(NamedTuple):
    # The instance id that Compute showed, or "" for no such VM. None until it has been asked.
    found: str | None = None
    selected: bool = False
    # The instance id whose attributes have been read, and stored if they had changed.
    read: str | None = None
    fault: Fault | None = None


class PollRequest(NamedTuple):
    id: str
    project: str
    question: Question
    seconds: float
    answer: Answer = Answer()


def post(tx: Transaction, asks: Sequence[PollRequest]) -> list[None]:
    """Open or update asks. One with no time left is withdrawn."""
    latest = {ask.id: ask for ask in asks}
    rows = _rows(tx, list(latest))
    for ask in latest.values():
        tx.asked(ask.id)
        if ask.seconds > 0:
            row = rows.get(ask.id) or tables.PollRequest(id=ask.id, project=ask.project, answer={})
            row.question = ask.question._asdict()
            row.expires_at = tx.now + timedelta(seconds=ask.seconds)
            tx.session.add(row)
    withdrawn = [ask.id for ask in latest.values() if ask.seconds <= 0]
    tx.session.execute(delete(tables.PollRequest).where(tables.PollRequest.id.in_(withdrawn)))
    return [None] * len(asks)


def answer(tx: Transaction, answers: Mapping[str, Answer]) -> None:
    for request_id, row in _rows(tx, list(answers)).items():
        fault = answers[request_id].fault
        row.answer = {**answers[request_id]._asdict(), "fault": fault and list(fault)}
        tx.asked(request_id)


def load(
    db: Snapshot, *, ids: Sequence[str] | None = None, project: str | None = None
) -> dict[str, PollRequest]:
    query = select(tables.PollRequest.__table__).where(tables.PollRequest.expires_at > db.now)
    if ids is not None and len(ids) <= 10_000:  # past that, the list costs more than it saves
        query = query.where(tables.PollRequest.id.in_(ids))
    if project is not None:
        query = query.where(tables.PollRequest.project == project)
    asks = {}
    for row in db.session.connection().execute(query):
        fault = row.answer.get("fault")
        asks[row.id] = PollRequest(
            row.id,
            row.project,
            Question(**row.question),
            (row.expires_at - db.now).total_seconds(),
            Answer(**{**row.answer, "fault": fault and Fault(*fault)}),
        )
    return asks


def _rows(tx: Transaction, ids: Sequence[str]) -> dict[str, tables.PollRequest]:
    rows = tx.session.scalars(select(tables.PollRequest).where(tables.PollRequest.id.in_(ids)))
    return {row.id: row for row in rows}
