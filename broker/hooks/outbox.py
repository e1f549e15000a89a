"""Finds the events that an endpoint has yet to get, and records how sending them went.

Nothing is queued: the event log is the outbox, and a cursor passes an event only once its
receiver has taken it. So a crash can repeat a delivery, but never lose one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from http import HTTPStatus

import orjson
import structlog
from sqlalchemy import select

from broker.errors import Problem
from broker.events import feed
from broker.hooks import attempts, endpoints, filters, retries
from broker.hooks.sender import Message, Outcome
from broker.store.tables import Endpoint, EndpointState
from broker.store.transaction import Snapshot, Transaction

ROUND_SIZE = 200

log = structlog.get_logger()


@dataclass(slots=True)
class Round:
    """Some events for one endpoint, which are sent in turn and then settled in one write."""

    endpoint: Endpoint
    messages: list[Message] = field(default_factory=list)
    # Where the cursor stands once all are taken. It passes the events that the filter left out.
    end: int = 0
    # Instead of messages: how long a retry has yet to wait, or why there can be none.
    wait_seconds: float = 0
    obstacle: str | None = None
    outcomes: list[Outcome] = field(default_factory=list)

    @property
    def cursor(self) -> int:
        taken = sum(outcome.error is None for outcome in self.outcomes)
        waiting = self.messages[taken].revision if taken < len(self.messages) else None
        return self.end if waiting is None else waiting - 1


def enabled(db: Snapshot) -> Sequence[str]:
    query = select(Endpoint.id).where(Endpoint.state == EndpointState.ENABLED)
    return db.session.scalars(query).all()


def next_round(db: Snapshot, endpoint_id: str) -> Round | None:
    endpoint = db.session.get(Endpoint, endpoint_id)
    if endpoint is None or endpoint.state is not EndpointState.ENABLED:
        return None
    if endpoint.retry_at and endpoint.retry_at > db.now:
        return Round(endpoint, wait_seconds=(endpoint.retry_at - db.now).total_seconds())
    try:
        endpoints.require_history(db, endpoint.cursor)
    except Problem as gone:
        return Round(endpoint, end=endpoint.cursor, obstacle=gone.detail)
    batch = feed.read(db, filters.matches(db, endpoint), endpoint.cursor, ROUND_SIZE)
    messages = [
        Message(e.id, orjson.loads(e.body)["type"], e.revision, e.body) for e in batch.events
    ]
    return Round(endpoint, messages, batch.revision)


def settle(tx: Transaction, rounds: Sequence[Round]) -> list[None]:
    for done in rounds:
        if endpoint := tx.session.get(Endpoint, done.endpoint.id):
            attempts.record(tx, endpoint, done.outcomes)
            if done.outcomes:
                endpoint.active_at = tx.now
            if endpoint.replays == done.endpoint.replays:
                endpoint.cursor = done.cursor
                # What an earlier URL answered says nothing of the present one.
                if endpoint.state is EndpointState.ENABLED and endpoint.url == done.endpoint.url:
                    _judge(tx, endpoint, done)
    return [None] * len(rounds)


def _judge(tx: Transaction, endpoint: Endpoint, done: Round) -> None:
    if endpoint.failures and done.outcomes and done.outcomes[0].error is None:
        log.info("webhook recovered", endpoint=endpoint.id)
        endpoints.forget_failures(endpoint)
    if done.obstacle:
        _disable(tx, endpoint, done.obstacle)
    elif done.outcomes and done.outcomes[-1].error:
        _fail(tx, endpoint, done.outcomes[-1])


def _fail(tx: Transaction, endpoint: Endpoint, outcome: Outcome) -> None:
    endpoint.failures += 1
    endpoint.failing_since = endpoint.failing_since or tx.now
    if outcome.status == HTTPStatus.GONE:
        _disable(tx, endpoint, "The receiver answered 410, which asks for no more events.")
    elif tx.now - endpoint.failing_since >= retries.GIVE_UP_AFTER:
        _disable(tx, endpoint, f"It failed for {retries.GIVE_UP_AFTER.days} days. {outcome.error}")
    else:
        if endpoint.problem != outcome.error:
            log.warning("webhook failing", endpoint=endpoint.id, cause=outcome.error)
        endpoint.problem = outcome.error
        endpoint.retry_at = tx.now + retries.delay(endpoint.failures, outcome.retry_after)


def _disable(tx: Transaction, endpoint: Endpoint, cause: str) -> None:
    log.error("webhook disabled", endpoint=endpoint.id, cause=cause)
    endpoint.state, endpoint.problem, endpoint.retry_at = EndpointState.DISABLED, cause, None
