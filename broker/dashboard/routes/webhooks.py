"""Webhook endpoints and their attempt logs."""

from typing import Annotated

from fastapi import Form, Response
from pydantic import BaseModel

from broker.dashboard import pages
from broker.errors import Problem
from broker.hooks import endpoints
from broker.hooks.attempts import AttemptListing
from broker.hooks.endpoints import EndpointId
from broker.instances import sources
from broker.model import EventType
from broker.runtime import queries

router = pages.router()

PATH = "/webhooks/{endpoint}"


class Typed(BaseModel):
    url: str = ""
    description: str = ""
    types: list[str] = []
    sources: list[str] = []


@router.get("/webhooks")
async def show_endpoints(visit: pages.Administering) -> Response:
    return await _listing(visit, Typed(), None)


@router.post("/webhooks")
async def add_endpoint(visit: pages.Administering, typed: Annotated[Typed, Form()]) -> Response:
    try:
        new = pages.parse(endpoints.NewEndpoint, typed.model_dump())
        return _show_secret(visit, await endpoints.create(visit.fleet, visit.who, new))
    except Problem as refusal:
        return await _listing(visit, typed, refusal)


@router.get(PATH)
async def show_endpoint(visit: pages.Administering, endpoint: EndpointId) -> Response:
    wanted = visit.filters(AttemptListing)
    return visit.show(
        "webhook.html",
        endpoint=await visit.fleet.read(endpoints.get, visit.who, endpoint),
        attempts=await visit.fleet.read(endpoints.attempt_log, visit.who, endpoint, wanted),
        wanted=wanted,
    )


@router.post(f"{PATH}/test")
async def send_test(visit: pages.Administering, endpoint: EndpointId) -> Response:
    attempt = await endpoints.send_test(visit.fleet, visit.who, endpoint)
    notice = "The test event arrived." if attempt["ok"] else f"The test failed. {attempt['error']}"
    return pages.go_to(f"/webhooks/{endpoint}", notice)


@router.post(f"{PATH}/replay")
async def replay(
    visit: pages.Administering, endpoint: EndpointId, after: Annotated[queries.Revision, Form()]
) -> Response:
    await visit.fleet.write(endpoints.replay, visit.who, endpoint, after)
    return pages.go_to(f"/webhooks/{endpoint}", f"It goes on from event #{after + 1}.")


@router.post(f"{PATH}/pause")
async def pause(visit: pages.Administering, endpoint: EndpointId) -> Response:
    await visit.fleet.write(endpoints.pause, visit.who, endpoint)
    return pages.go_to(f"/webhooks/{endpoint}", "Paused. It keeps its place.")


@router.post(f"{PATH}/resume")
async def resume(visit: pages.Administering, endpoint: EndpointId) -> Response:
    await visit.fleet.write(endpoints.resume, visit.who, endpoint)
    return pages.go_to(f"/webhooks/{endpoint}", "It goes on where it stopped.")


@router.post(f"{PATH}/rotate")
async def rotate(visit: pages.Administering, endpoint: EndpointId) -> Response:
    return _show_secret(visit, await visit.fleet.write(endpoints.rotate, visit.who, endpoint))


@router.post(f"{PATH}/delete")
async def delete(visit: pages.Administering, endpoint: EndpointId) -> Response:
    await visit.fleet.write(endpoints.delete, visit.who, endpoint)
    return pages.go_to("/webhooks", "Deleted the endpoint.")


def _show_secret(visit: pages.Visit, endpoint: endpoints.WithSecret) -> Response:
    then = f"/webhooks/{endpoint['id']}"
    return visit.show(
        "secret.html", what="The signing secret", secret=endpoint["secret"], then=then
    )


async def _listing(visit: pages.Visit, typed: Typed, refusal: Problem | None) -> Response:
    return visit.show(
        "webhooks.html",
        refusal.status if refusal else 200,
        endpoints=await visit.fleet.read(endpoints.describe, visit.who),
        types=list(EventType),
        sources=sources.visible(visit.fleet.settings, visit.who),
        typed=typed,
        refusal=refusal,
    )
