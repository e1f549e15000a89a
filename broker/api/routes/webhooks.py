"""Webhook endpoints."""

from typing import Annotated, TypedDict

from fastapi import Path, Query, Response

from broker.api import problems, routing
from broker.api.auth import Admin
from broker.api.routing import Json, Note, TheRuntime
from broker.hooks import endpoints
from broker.hooks.attempts import AttemptListing, AttemptView
from broker.hooks.endpoints import Replayed, WithSecret
from broker.hooks.views import EndpointView
from broker.runtime import queries

router = routing.router("Webhooks")

Id = Annotated[endpoints.EndpointId, Path()]
ENDPOINT = "/webhooks/{endpoint}"
HISTORY_GONE = problems.documented({410: "The history kept doesn't reach that revision"})


class Endpoints(TypedDict):
    webhooks: list[EndpointView]


class Attempts(TypedDict):
    attempts: list[AttemptView]


class Replay(queries.Noted):
    after: queries.Revision
    """The events after this revision are sent; 0 for all."""


@router.post(
    "/webhooks",
    status_code=201,
    response_model=WithSecret,
    responses=problems.documented(
        {409: "There are too many endpoints", 422: "A malformed request, or a refused destination"}
    ),
)
async def create_webhook(runtime: TheRuntime, who: Admin, new: endpoints.NewEndpoint) -> Response:
    """Send events from now on, signed and in order. Scope `admin`."""
    return Json(await endpoints.create(runtime, who, new), 201)


@router.get("/webhooks", response_model=Endpoints)
async def list_webhooks(
    runtime: TheRuntime, who: Admin, wanted: Annotated[endpoints.EndpointFilter, Query()]
) -> Response:
    """Scope `admin`."""
    return Json({"webhooks": await runtime.read(endpoints.describe, who, wanted)})


@router.get(ENDPOINT, response_model=EndpointView)
async def get_webhook(runtime: TheRuntime, who: Admin, endpoint: Id) -> Response:
    """Scope `admin`."""
    return Json(await runtime.read(endpoints.get, who, endpoint))


@router.patch(
    ENDPOINT,
    response_model=EndpointView,
    responses=problems.documented({422: "A malformed request, or a refused destination"}),
)
async def edit_webhook(
    runtime: TheRuntime, who: Admin, endpoint: Id, edit: endpoints.Edit
) -> Response:
    """Change its URL, filters or description. Its cursor and secret stay. Scope `admin`."""
    return Json(await endpoints.edit(runtime, who, endpoint, edit))


@router.delete(ENDPOINT, status_code=204)
async def delete_webhook(runtime: TheRuntime, who: Admin, endpoint: Id, note: Note) -> None:
    """Scope `admin`."""
    await runtime.write(endpoints.delete, who, endpoint, note)


@router.post(ENDPOINT + "/pause", response_model=EndpointView)
async def pause_webhook(runtime: TheRuntime, who: Admin, endpoint: Id, note: Note) -> Response:
    """Stop sending, and keep its place for as long as the history lasts. Scope `admin`."""
    return Json(await runtime.write(endpoints.pause, who, endpoint, note))


@router.post(ENDPOINT + "/resume", response_model=EndpointView, responses=HISTORY_GONE)
async def resume_webhook(runtime: TheRuntime, who: Admin, endpoint: Id, note: Note) -> Response:
    """Go on where it stopped, or retry a failing one now. Scope `admin`."""
    return Json(await runtime.write(endpoints.resume, who, endpoint, note))


@router.post(ENDPOINT + "/replay", response_model=Replayed, responses=HISTORY_GONE)
async def replay_webhook(runtime: TheRuntime, who: Admin, endpoint: Id, replay: Replay) -> Response:
    """Move its cursor, back or forward. One that is stopped stays so. Scope `admin`."""
    return Json(await runtime.write(endpoints.replay, who, endpoint, replay.after, replay.note))


@router.post(ENDPOINT + "/rotate", response_model=WithSecret)
async def rotate_webhook_secret(
    runtime: TheRuntime, who: Admin, endpoint: Id, note: Note
) -> Response:
    """Make a new secret. The last one signs too, for a day. Scope `admin`."""
    return Json(await runtime.write(endpoints.rotate, who, endpoint, note))


@router.post(ENDPOINT + "/test", response_model=AttemptView)
async def test_webhook(runtime: TheRuntime, who: Admin, endpoint: Id) -> Response:
    """Send a `webhook.test` event now; `ok` tells how that went. Scope `admin`."""
    return Json(await endpoints.send_test(runtime, who, endpoint))


@router.get(ENDPOINT + "/attempts", response_model=Attempts)
async def list_webhook_attempts(
    runtime: TheRuntime, who: Admin, endpoint: Id, wanted: Annotated[AttemptListing, Query()]
) -> Response:
    """Newest first. The last 1,000 are kept. Scope `admin`."""
    return Json({"attempts": await runtime.read(endpoints.attempt_log, who, endpoint, wanted)})
