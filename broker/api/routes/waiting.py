"""The routes that hold a request open: waits, and the event feed."""

from functools import partial
from typing import Annotated, TypedDict

import orjson
from fastapi import Query, Request, Response

from broker.api import lists, problems, routing
from broker.api.auth import Reader
from broker.api.routing import Json, TheRuntime
from broker.events import feed
from broker.waits.open_waits import OpenWaits
from broker.waits.request import WaitRequest
from broker.waits.result import Ready

router = routing.router("Waiting")

JSON_LINES = "application/jsonl"


class Feed(TypedDict):
    revision: int
    events: list[feed.EventView]


@router.get(
    "/wait",
    response_model=Ready,
    responses=problems.documented(
        {
            408: "The time ran out; `pending` lists who lacks what",
            410: "The `instance_id` asked for is gone",
            424: "Waiting can't help: `guest_failed`, `attributes_disabled`, `stopped`, "
            "`not_selected`, `key_held`, `highstate_failed`, `fleet_failed` or `source_failing`",
        }
    ),
)
async def wait(request: Request, who: Reader, wanted: Annotated[WaitRequest, Query()]) -> Response:
    """Hold until one VM, or `count` VMs of a fleet, have what is asked for."""
    waits: OpenWaits = request.app.state.waits
    return Json(await routing.hold(request, waits.wait(who, wanted)))


@router.get(
    "/events",
    response_model=Feed,
    responses=problems.documented({410: "`after` is not in the history that is kept"}),
)
async def follow_events(
    request: Request, runtime: TheRuntime, who: Reader, wanted: Annotated[feed.FeedRequest, Query()]
) -> Response:
    """The events after a revision, in order. Pass the answer's `revision` as the next `after`."""
    batch = await routing.hold(request, feed.feed(runtime, who, wanted))
    return Json(
        {"revision": batch.revision, "events": [orjson.Fragment(e.body) for e in batch.events]}
    )


@router.get(
    "/events/export",
    response_class=Response,
    responses={200: {"content": {JSON_LINES: {}}, "description": "One event on each line"}},
)
async def export_events(
    request: Request, who: Reader, wanted: Annotated[feed.EventFilter, Query()]
) -> Response:
    """All the events that are kept and match, oldest first, as JSON Lines."""
    render = partial(feed.export, who=who, wanted=wanted)
    start: int | None = None
    response = await lists.stream(request, render, start, JSON_LINES)
    response.headers["Content-Disposition"] = 'attachment; filename="events.jsonl"'
    return response
