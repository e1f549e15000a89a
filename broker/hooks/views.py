"""An endpoint as operators see it: what it gets, how far behind it is, and what is wrong."""

from datetime import datetime, timedelta
from typing import Annotated, Literal, TypedDict

from pydantic import Field
from sqlalchemy import func, select

from broker.events.types import EventType
from broker.hooks import destinations, filters
from broker.runtime.queries import Time
from broker.store import source_names
from broker.store.tables import Endpoint, EndpointState, Event
from broker.store.transaction import Snapshot, iso

# A healthy endpoint's progress is saved every second.
STALLED_AFTER = timedelta(seconds=3)

Health = Literal["ok", "degraded", "stalled", "failing", "paused", "disabled"]


class Configuration(TypedDict):
    id: Annotated[str, Field(examples=["wh_5c1f0e7a9b3d2468"])]
    url: Annotated[str, Field(description="With any credentials and query hidden.")]
    description: str | None
    types: Annotated[list[EventType], Field(description="Empty for all but the admins'.")]
    sources: Annotated[list[str], Field(description="Empty for all.")]
    projects: Annotated[list[str] | None, Field(description="Null for all.")]
    state: EndpointState
    cursor: Annotated[int, Field(description="It is done with the events up to this revision.")]


class EndpointView(Configuration):
    health: Health
    lag: Annotated[int, Field(description="The events that it has yet to get.")]
    behind_since: Annotated[Time | None, Field(description="The time of the first of those.")]
    problem: Annotated[str | None, Field(description="What is wrong, if anything.")]
    failures: Annotated[int, Field(description="In a row.")]
    failing_since: Time | None
    retry_at: Time | None
    old_secret_until: Annotated[Time | None, Field(description="Both secrets sign until then.")]
    created_at: Time
    created_by: str


def configuration(db: Snapshot, endpoint: Endpoint) -> Configuration:
    return {
        "id": endpoint.id,
        "url": destinations.redacted(endpoint.url),
        "description": endpoint.description,
        "types": [EventType(name) for name in endpoint.types],
        "sources": sorted({source_names.present(db, name) or name for name in endpoint.sources}),
        "projects": endpoint.projects,
        "state": endpoint.state,
        "cursor": endpoint.cursor,
    }


def endpoint(db: Snapshot, endpoint: Endpoint) -> EndpointView:
    waiting = select(func.count(), func.min(Event.timestamp)).where(
        Event.revision > endpoint.cursor, filters.matches(db, endpoint)
    )
    lag, behind_since = db.session.execute(waiting).one()
    health, problem = _health(db, endpoint, behind_since)
    return {
        **configuration(db, endpoint),
        "health": health,
        "lag": lag,
        "behind_since": _time(behind_since),
        "problem": problem,
        "failures": endpoint.failures,
        "failing_since": _time(endpoint.failing_since),
        "retry_at": _time(endpoint.retry_at),
        "old_secret_until": _time(endpoint.old_secret_until),
        "created_at": iso(endpoint.created_at),
        "created_by": endpoint.created_by,
    }


def _health(
    db: Snapshot, endpoint: Endpoint, behind_since: datetime | None
) -> tuple[Health, str | None]:
    if endpoint.state is EndpointState.PAUSED:
        return "paused", endpoint.problem
    if endpoint.state is EndpointState.DISABLED:
        return "disabled", endpoint.problem
    if endpoint.failures:
        return "failing", endpoint.problem
    if behind_since:
        silent_since = max(behind_since, endpoint.active_at or behind_since)
        if db.now - silent_since > STALLED_AFTER:
            return "stalled", "An event is waiting, and the receiver has not answered yet."
    if removed := filters.removed_sources(db, endpoint):
        return "degraded", (
            f"The settings no longer have the source {', '.join(removed)}, so no new VM's events "
            f"will come from it. Choose others: `broker webhooks edit {endpoint.id} --source NAME`."
        )
    return "ok", None


def _time(time: datetime | None) -> str | None:
    return iso(time) if time else None
