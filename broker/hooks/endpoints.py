"""What operators do to webhook endpoints."""

import base64
import secrets
import uuid
from collections.abc import Container
from contextlib import aclosing
from datetime import timedelta
from typing import Annotated

import orjson
from pydantic import ConfigDict, Field
from sqlalchemy import func, select

from broker.auth import visibility
from broker.errors import Problem
from broker.events import admin, feed
from broker.events.types import FOR_ADMINS, EventType
from broker.hooks import attempts, destinations, views
from broker.hooks.attempts import AttemptListing, AttemptView
from broker.hooks.sender import Message, Outcome, Sender
from broker.hooks.views import EndpointView
from broker.model import Principal
from broker.runtime import queries
from broker.runtime.runtime import Runtime
from broker.store import source_names
from broker.store.tables import Endpoint, EndpointState
from broker.store.transaction import Snapshot, Transaction, iso

TEST_TYPE = "webhook.test"
MAX_ENDPOINTS = 200
OLD_SECRET_SIGNS_FOR = timedelta(days=1)
_EDITABLE = ("url", "types", "sources", "projects", "description")

EndpointId = Annotated[
    str, queries.shaped(r"[\w-]{1,64}", "an id from `broker webhooks list`", "wh_5c1f0e7a9b3d2468")
]
Url = Annotated[str, Field(max_length=2048)]


class _Choices(queries.Noted):
    types: tuple[EventType, ...] | None = Field(None, max_length=100)
    """Without any, all but those for admins."""
    sources: tuple[queries.Text, ...] | None = Field(None, max_length=1000)
    """Without any, all."""
    projects: tuple[queries.Project, ...] | None = Field(None, min_length=1, max_length=1000)
    """Null for all that the caller sees."""
    description: queries.Text | None = None


class NewEndpoint(_Choices):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"url": "https://hooks.example.com/broker", "types": ["key.held"]}]
        }
    )

    url: Url
    """A user and password in it are sent as basic authentication."""


class Edit(_Choices):
    """A field that is left out stays as it is."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"types": ["key.approved", "key.revoked"]}]}
    )

    url: Url | None = None


class EndpointFilter(queries.Request):
    type: EventType | None = None
    """Only endpoints that get events of this type."""
    source: queries.Text | None = None
    """Only endpoints that get this source's events."""


class WithSecret(EndpointView):
    secret: Annotated[str, Field(description="Shown this once.", examples=["whsec_…"])]


class Replayed(EndpointView):
    outcome: Annotated[str, Field(description="What will happen now, in words.")]


async def create(runtime: Runtime, who: Principal, new: NewEndpoint) -> WithSecret:
    return await runtime.write(_add, who, await _checked(runtime, new.url), new)


async def edit(runtime: Runtime, who: Principal, endpoint_id: str, wanted: Edit) -> EndpointView:
    """The cursor and the secret stay, so no event is lost, repeated or put out of order."""
    # The URL as it is shown lacks its credentials, and must not replace the real one.
    shown = destinations.redacted((await runtime.read(_find, who, endpoint_id)).url)
    is_new = wanted.url is not None and wanted.url.strip() != shown
    url = await _checked(runtime, wanted.url or "") if is_new else None
    return await runtime.write(_edit, who, endpoint_id, url, wanted)


def describe(
    db: Snapshot, who: Principal, wanted: EndpointFilter | None = None
) -> list[EndpointView]:
    rows = db.session.scalars(select(Endpoint).order_by(Endpoint.created_at, Endpoint.id))
    found = [row for row in rows if who.covers(row.projects)]
    if wanted and wanted.type:
        by_default = [] if wanted.type in FOR_ADMINS else [wanted.type]
        found = [row for row in found if wanted.type in (row.types or by_default)]
    if wanted and wanted.source:
        [source] = visibility.sources(db.settings, who, [wanted.source])
        names = source_names.with_other_names(db, [source.name])
        found = [row for row in found if not row.sources or names.intersection(row.sources)]
        found = [row for row in found if not row.projects or source.project in row.projects]
    return [views.endpoint(db, row) for row in found]


def get(db: Snapshot, who: Principal, endpoint_id: str) -> EndpointView:
    return views.endpoint(db, _find(db, who, endpoint_id))


def attempt_log(
    db: Snapshot, who: Principal, endpoint_id: str, wanted: AttemptListing
) -> list[AttemptView]:
    return attempts.latest(db, _find(db, who, endpoint_id), wanted)


def pause(
    tx: Transaction, who: Principal, endpoint_id: str, note: str | None = None
) -> EndpointView:
    endpoint = _find(tx, who, endpoint_id)
    endpoint.state, endpoint.retry_at = EndpointState.PAUSED, None
    return _announce(tx, who, endpoint, "paused", note)


def resume(
    tx: Transaction, who: Principal, endpoint_id: str, note: str | None = None
) -> EndpointView:
    endpoint = _find(tx, who, endpoint_id)
    require_history(tx, endpoint.cursor)
    endpoint.state = EndpointState.ENABLED
    _start_afresh(tx, endpoint)
    return _announce(tx, who, endpoint, "resumed", note)


def replay(
    tx: Transaction, who: Principal, endpoint_id: str, after: int, note: str | None = None
) -> Replayed:
    endpoint = _find(tx, who, endpoint_id)
    require_history(tx, after)
    endpoint.cursor = after
    endpoint.replays += 1
    _start_afresh(tx, endpoint)
    view = _announce(tx, who, endpoint, "replayed", note)
    events = f"{view['lag']:,} event{'' if view['lag'] == 1 else 's'} after revision {after}"
    if endpoint.state is EndpointState.ENABLED:
        return {**view, "outcome": f"It is getting the {events}, and then new ones."}
    outcome = f"It is {endpoint.state}, so nothing is sent yet. Resume it to send the {events}."
    return {**view, "outcome": outcome}


def rotate(
    tx: Transaction, who: Principal, endpoint_id: str, note: str | None = None
) -> WithSecret:
    endpoint = _find(tx, who, endpoint_id)
    endpoint.old_secret, endpoint.secret = endpoint.secret, _new_secret()
    endpoint.old_secret_until = tx.now + OLD_SECRET_SIGNS_FOR
    return {**_announce(tx, who, endpoint, "rotated", note), "secret": endpoint.secret}


def delete(tx: Transaction, who: Principal, endpoint_id: str, note: str | None = None) -> None:
    endpoint = _find(tx, who, endpoint_id)
    _announce(tx, who, endpoint, "deleted", note)
    tx.session.delete(endpoint)


async def send_test(runtime: Runtime, who: Principal, endpoint_id: str) -> AttemptView:
    """Sent at once from this replica, whatever the endpoint's state, and never retried."""
    endpoint = await runtime.read(_find, who, endpoint_id)
    event_id, now = uuid.uuid4().hex, iso(runtime.database.clock())
    event = {"id": event_id, "revision": None, "type": TEST_TYPE, "timestamp": now}
    body = orjson.dumps(
        {**event, "actor": who.name, "note": None, "data": {"endpoint": endpoint.id}}
    )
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


def _start_afresh(tx: Transaction, endpoint: Endpoint) -> None:
    if endpoint.state is EndpointState.ENABLED:
        forget_failures(endpoint)
        endpoint.active_at = tx.now


async def _checked(runtime: Runtime, typed: str) -> str:
    url = destinations.parse(typed)
    await destinations.check(url, runtime.settings.webhooks.allow_networks)
    return str(url)


def _add(tx: Transaction, who: Principal, url: str, new: NewEndpoint) -> WithSecret:
    endpoint = Endpoint(
        id=f"wh_{secrets.token_hex(8)}",
        url=url,
        created_at=tx.now,
        created_by=who.name,
        secret=_new_secret(),
        state=EndpointState.ENABLED,
        cursor=tx.revision,
    )
    _choose(tx, who, endpoint, new, _Choices.model_fields.keys())
    if tx.session.scalars(select(func.count(Endpoint.id))).one() >= MAX_ENDPOINTS:
        detail = f"A broker has at most {MAX_ENDPOINTS} endpoints. Delete one first."
        raise Problem(409, "too_many_endpoints", detail)
    tx.session.add(endpoint)
    tx.session.flush()
    return {**_announce(tx, who, endpoint, "created", new.note), "secret": endpoint.secret}


def _edit(
    tx: Transaction, who: Principal, endpoint_id: str, url: str | None, wanted: Edit
) -> EndpointView:
    endpoint = _find(tx, who, endpoint_id)
    before = {field: getattr(endpoint, field) for field in _EDITABLE}
    endpoint.url = url or endpoint.url
    _choose(tx, who, endpoint, wanted, wanted.model_fields_set)
    changed = [field for field in _EDITABLE if getattr(endpoint, field) != before[field]]
    if not changed:
        return views.endpoint(tx, endpoint)
    if changed != ["description"]:
        _start_afresh(tx, endpoint)
    return _announce(tx, who, endpoint, "edited", wanted.note, changed=changed)


def _choose(
    tx: Transaction, who: Principal, endpoint: Endpoint, choices: _Choices, given: Container[str]
) -> None:
    if "description" in given:
        endpoint.description = choices.description
    if "types" in given:
        endpoint.types = sorted(set(choices.types or ()))
    if "projects" in given:
        for project in choices.projects or ():
            visibility.require_project(tx.settings, who, project)
        chosen = choices.projects or who.projects
        endpoint.projects = None if chosen is None else sorted(set(chosen))
    if "sources" in given:
        endpoint.sources = sorted(set(choices.sources or ()))
    if "sources" in given or "projects" in given:
        projects = None if endpoint.projects is None else frozenset(endpoint.projects)
        names = endpoint.sources if "sources" in given else _present_sources(tx, endpoint)
        visibility.sources(tx.settings, Principal(who.name, who.scope, projects), names)


def _present_sources(db: Snapshot, endpoint: Endpoint) -> list[str]:
    return [name for old in endpoint.sources if (name := source_names.present(db, old))]


def _announce(
    tx: Transaction,
    who: Principal,
    endpoint: Endpoint,
    change: str,
    note: str | None,
    **more: object,
) -> EndpointView:
    data = {"change": change, **more, **views.configuration(tx, endpoint)}
    admin.emit(tx, EventType.WEBHOOK_CHANGED, who, endpoint.projects, data, note)
    return views.endpoint(tx, endpoint)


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
