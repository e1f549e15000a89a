"""Each endpoint's log of its latest attempts."""

from collections.abc import Sequence
from typing import Annotated, TypedDict

from pydantic import Field
from sqlalchemy import delete, insert, select

from broker.hooks.sender import Outcome
from broker.runtime import queries
from broker.runtime.queries import Time
from broker.store.tables import Attempt, Endpoint
from broker.store.transaction import Snapshot, Transaction, iso

KEPT = 1000


class AttemptListing(queries.Request):
    limit: int = Field(100, ge=1, le=KEPT)
    failed: bool = False
    """Only those that failed."""
    before: queries.Revision | None = None
    """Only those with a lower `number`, for the next page."""


class AttemptView(TypedDict):
    number: int
    at: Time
    event_id: str
    type: Annotated[str, Field(examples=["key.approved"])]
    revision: Annotated[int | None, Field(description="Null for a test.")]
    ok: bool
    status: Annotated[int | None, Field(description="Null if no answer came.", examples=[204])]
    error: str | None
    seconds: float


def record(tx: Transaction, endpoint: Endpoint, outcomes: Sequence[Outcome]) -> None:
    rows = [
        {
            "endpoint": endpoint.id,
            "number": number,
            "at": outcome.at,
            "event_id": outcome.message.id,
            "type": outcome.message.type,
            "revision": outcome.message.revision,
            "status": outcome.status,
            "error": outcome.error,
            "seconds": round(outcome.seconds, 4),
        }
        for number, outcome in enumerate(outcomes, endpoint.attempts + 1)
    ]
    if rows:
        endpoint.attempts += len(rows)
        old = (Attempt.endpoint == endpoint.id) & (Attempt.number <= endpoint.attempts - KEPT)
        tx.connection.execute(insert(Attempt), rows)
        tx.connection.execute(delete(Attempt).where(old))


def latest(db: Snapshot, endpoint: Endpoint, wanted: AttemptListing) -> list[AttemptView]:
    query = select(Attempt).where(Attempt.endpoint == endpoint.id).order_by(Attempt.number.desc())
    if wanted.failed:
        query = query.where(Attempt.error.is_not(None))
    if wanted.before is not None:
        query = query.where(Attempt.number < wanted.before)
    return [
        {
            "number": attempt.number,
            "at": iso(attempt.at),
            "event_id": attempt.event_id,
            "type": attempt.type,
            "revision": attempt.revision,
            "ok": attempt.error is None,
            "status": attempt.status,
            "error": attempt.error,
            "seconds": attempt.seconds,
        }
        for attempt in db.session.scalars(query.limit(wanted.limit))
    ]
