"""What operators do to webhook endpoints."""

import base64
import secrets
import uuid
from contextlib import aclosing
from datetime import datetime, timedelta
from typing import Annotated

import orjson
from pydantic import Field, StringConstraints
from sqlalchemy import func, select
from typing_extensions import TypedDict

from broker.auth import visibility
from broker.errors import Problem
from broker.events import feed
from broker.events.types import EventType
from broker.hooks import attempts, destinations
from broker.hooks.attempts import AttemptListing, AttemptView
from broker.hooks.sender import Message, Outcome, Sender
from broker.model import Principal
from broker.runtime import queries
from broker.runtime.queries import Time
from broker.runtime.runtime import Runtime
from broker.store.tables import Endpoint, EndpointState, Event
from broker.store.transaction import Snapshot, Transaction, iso

TEST_TYPE = "webhook.test"
MAX_ENDPOINTS = 200
OLD_SECRET_SIGNS_FOR = timedelta(days=1)

EndpointId = Annotated[str, StringConstraints(pattern=r"^[\w-]{1,64}$")]


class NewEndpoint(queries.Request):
    url: str = Field(max_length=2048, examples=["https://hooks.example.com/broker"])
    """A user and password in it are sent as basic authentication."""
    types: tuple[EventType, ...] | None = Field(None, max_length=100)
    """Without any, all."""
    sources: tuple[queries.Text, ...] | None = Field(None, max_length=1000)
    """Without any, all."""
    projects: tuple[queries.Project, ...] | None = Field(None, min_length=1, max_length=1000)
    """Without it, all that its maker sees."""
    description: queries.Text | None = None


class EndpointFilter(queries.Request):
    type: EventType | None = None
    """Only endpoints that get events of this type."""
    source: queries.Text | None = None
    """Only endpoints that get this source's events."""


class EndpointView(TypedDict):
    id: Annotated[str, Field(examples=["wh_5c1f0e7a9b3d2468"])]
    url: Annotated[str, Field(description="With any credentials and query hidden.")]
    description: str | None
    types: Annotated[list[EventType], Field(description="Empty for all.")]
    sources: Annotated[list[str], Field(description="Empty for all.")]
    projects: Annotated[list[str] | None, Field(description="Null for all.")]
    state: EndpointState
    cursor: Annotated[int, Field(description="It is done with the events up to this revision.")]
    lag: Annotated[int, Field(description="Revisions past the cursor, before filtering.")]
    behind_since: Annotated[Time | None, Field(description="The time of the first of those.")]
    problem: Annotated[str | None, Field(description="Why it is failing or disabled.")]
    failures: Annotated[int, Field(description="In a row.")]
    failing_since: Time | None
    retry_at: Time | None
    old_secret_until: Annotated[Time | None, Field(description="Both secrets sign until then.")]
    created_at: Time
    created_by: str


class WithSecret(EndpointView):
    secret: Annotated[str, Field(description="Shown this once.", examples=["whsec_…"])]


async def create(runtime: Runtime, who: Principal, new: NewEndpoint) -> WithSecret:
    url = destinations.parse(new.url)
    await destinations.check(url, runtime.settings.webhooks.allow_networks)
    return await runtime.write(_add, who, str(url), new)


def describe(
    db: Snapshot, who: Principal, wanted: EndpointFilter | None = None
) -> list[EndpointView]:
    rows = db.session.scalars(select(Endpoint).order_by(Endpoint.created_at, Endpoint.id))
    found = [row for row in rows if who.covers(row.projects)]
    if wanted and wanted.type:
        found = [row for row in found if not row.types or wanted.type in row.types]
    if wanted and wanted.source:
        [source] = visibility.sources(db.settings, who, [wanted.source])
        found = [row for row in found if not row.sources or source.name in row.sources]
        found = [row for row in found if not row.projects or source.project in row.projects]
    return [_view(db, row) for row in found]


def get(db: Snapshot, who: Principal, endpoint_id: str) -> EndpointView:
    return _view(db, _find(db, who, endpoint_id))


def attempt_log(
    db: Snapshot, who: Principal, endpoint_id: str, wanted: AttemptListing
) -> list[AttemptView]:
    return attempts.latest(db, _find(db, who, endpoint_id), wanted)


def pause(tx: Transaction, who: Principal, endpoint_id: str) -> EndpointView:
    endpoint = _find(tx, who, endpoint_id)
    endpoint.state, endpoint.retry_at = EndpointState.PAUSED, None
    return _view(tx, endpoint)


def resume(tx: Transaction, who: Principal, endpoint_id: str) -> EndpointView:
    endpoint = _find(tx, who, endpoint_id)
    require_history(tx, endpoint.cursor)
    endpoint.state = EndpointState.ENABLED
    forget_failures(endpoint)
    return _view(tx, endpoint)


def replay(tx: Transaction, who: Principal, endpoint_id: str, after: int) -> EndpointView:
    endpoint = _find(tx, who, endpoint_id)
    require_history(tx, after)
    endpoint.cursor = after
    endpoint.replays += 1
    if endpoint.state is EndpointState.ENABLED:
        forget_failures(endpoint)
    return _view(tx, endpoint)


def rotate(tx: Transaction, who: Principal, endpoint_id: str) -> WithSecret:
    endpoint = _find(tx, who, endpoint_id)
    endpoint.old_secret, endpoint.secret = endpoint.secret, _new_secret()
    endpoint.old_secret_until = tx.now + OLD_SECRET_SIGNS_FOR
    return {**_view(tx, endpoint), "secret": endpoint.secret}


def delete(tx: Transaction, who: Principal, endpoint_id: str) -> None:
    tx.session.delete(_find(tx, who, endpoint_id))


async def send_test(runtime: Runtime, who: Principal, endpoint_id: str) -> AttemptView:
    """Sent at once from this replica, whatever the endpoint's state, and never retried."""
    endpoint = await runtime.read(_find, who, endpoint_id)
    event_id, now = uuid.uuid4().hex, iso(runtime.database.clock())
    event = {"id": event_id, "revision": None, "type": TEST_TYPE, "timestamp": now}
    body = orjson.dumps({**event, "actor": who.name, "data": {"endpoint": endpoint.id}})
    async with aclosing(Sender(endpoint.url, runtime.settings.webhooks.allow_networks)) as sender:
        outcome = await sender.send(endpoint, Message(event_id, TEST_TYPE, None, body))
    return await runtime.write(_record_test, who, endpoint_id, outcome)


def require_history(db: Snapshot, after: int) -> None:
    fix = (
        "Replay the endpoint from a revision in that range, then resume it; "
        "/v1/keys and /v1/instances show where any missed events led."
    )
    feed.require_history(db, after, fix)


def forget_failures(endpoint: Endpoint) -> None:
    endpoint.failures = 0
    endpoint.failing_since = endpoint.retry_at = endpoint.problem = None


def _add(tx: Transaction, who: Principal, url: str, new: NewEndpoint) -> WithSecret:
    for project in new.projects or ():
        visibility.require_project(tx.settings, who, project)
    projects = who.projects if new.projects is None else frozenset(new.projects)
    visibility.sources(tx.settings, Principal(who.name, who.scope, projects), new.sources or ())
    if tx.session.scalars(select(func.count(Endpoint.id))).one() >= MAX_ENDPOINTS:
        detail = f"A broker has at most {MAX_ENDPOINTS} endpoints. Delete one first."
        raise Problem(409, "too_many_endpoints", detail)
    endpoint = Endpoint(
        id=f"wh_{secrets.token_hex(8)}",
        url=url,
        description=new.description,
        types=sorted(set(new.types or ())),
        sources=sorted(set(new.sources or ())),
        projects=None if projects is None else sorted(projects),
        created_at=tx.now,
        created_by=who.name,
        secret=_new_secret(),
        state=EndpointState.ENABLED,
        cursor=tx.revision,
    )
    tx.session.add(endpoint)
    tx.session.flush()
    return {**_view(tx, endpoint), "secret": endpoint.secret}


def _record_test(
    tx: Transaction, who: Principal, endpoint_id: str, outcome: Outcome
) -> AttemptView:
    endpoint = _find(tx, who, endpoint_id)
    attempts.record(tx, endpoint, [outcome])
    return attempts.latest(tx, endpoint, AttemptListing(limit=1))[0]


def _new_secret() -> str:
    return "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()


def _find(db: Snapshot, who: Principal, endpoint_id: str) -> Endpoint:
    endpoint = db.session.get(Endpoint, endpoint_id)
    if endpoint is None or not who.covers(endpoint.projects):
        detail = f"No endpoint has the id {endpoint_id}. `broker webhooks list` shows them."
        raise Problem(404, "unknown_webhook", detail)
    return endpoint


def _view(db: Snapshot, endpoint: Endpoint) -> EndpointView:
    following = select(Event.timestamp).where(Event.revision > endpoint.cursor)
    return {
        "id": endpoint.id,
        "url": destinations.redacted(endpoint.url),
        "description": endpoint.description,
        "types": [EventType(name) for name in endpoint.types],
        "sources": endpoint.sources,
        "projects": endpoint.projects,
        "state": endpoint.state,
        "cursor": endpoint.cursor,
        "lag": db.revision - endpoint.cursor,
        "behind_since": _time(db.session.scalar(following.order_by(Event.revision).limit(1))),
        "problem": endpoint.problem,
        "failures": endpoint.failures,
        "failing_since": _time(endpoint.failing_since),
        "retry_at": _time(endpoint.retry_at),
        "old_secret_until": _time(endpoint.old_secret_until),
        "created_at": iso(endpoint.created_at),
        "created_by": endpoint.created_by,
    }


def _time(time: datetime | None) -> str | None:
    return iso(time) if time else None
