"""Webhook endpoints and their attempt logs."""

from typing import Annotated

from fastapi import Form, Response
from pydantic import BaseModel

from broker.auth import visibility
from broker.dashboard import pages
from broker.errors import Problem
from broker.events.types import EventType
from broker.hooks import endpoints
from broker.hooks.attempts import AttemptListing
from broker.hooks.endpoints import EndpointId
from broker.runtime import queries

router = pages.router()

PATH = "/webhooks/{endpoint}"


class FormValues(BaseModel):
    url: str = ""
    description: str = ""
    types: list[str] = []
    sources: list[str] = []


@router.get("/webhooks")
async def show_endpoints(page: pages.Administering) -> Response:
    return await _listing(page, FormValues(), None)


@router.post("/webhooks")
async def add_endpoint(page: pages.Administering, typed: Annotated[FormValues, Form()]) -> Response:
    try:
        new = pages.parse(endpoints.NewEndpoint, typed.model_dump())
        return await _show_secret(page, await endpoints.create(page.runtime, page.who, new))
    except Problem as refusal:
        return await _listing(page, typed, refusal)


@router.get(PATH)
async def show_endpoint(page: pages.Administering, endpoint: EndpointId) -> Response:
    wanted = page.filters(AttemptListing)
    return await page.show(
        "webhook.html",
        endpoint=await page.runtime.read(endpoints.get, page.who, endpoint),
        attempts=await page.runtime.read(endpoints.attempt_log, page.who, endpoint, wanted),
        wanted=wanted,
    )


@router.post(f"{PATH}/test")
async def send_test(page: pages.Administering, endpoint: EndpointId) -> Response:
    attempt = await endpoints.send_test(page.runtime, page.who, endpoint)
    toast = "The test event arrived." if attempt["ok"] else f"The test failed. {attempt['error']}"
    return pages.go_to(f"/webhooks/{endpoint}", toast)


@router.post(f"{PATH}/replay")
async def replay(
    page: pages.Administering, endpoint: EndpointId, after: Annotated[queries.Revision, Form()]
) -> Response:
    replayed = await page.runtime.write(endpoints.replay, page.who, endpoint, after)
    return pages.go_to(f"/webhooks/{endpoint}", replayed["outcome"])


@router.post(f"{PATH}/pause")
async def pause(page: pages.Administering, endpoint: EndpointId) -> Response:
    await page.runtime.write(endpoints.pause, page.who, endpoint)
    return pages.go_to(f"/webhooks/{endpoint}", "Paused. It keeps its place.")


@router.post(f"{PATH}/resume")
async def resume(page: pages.Administering, endpoint: EndpointId) -> Response:
    await page.runtime.write(endpoints.resume, page.who, endpoint)
    return pages.go_to(f"/webhooks/{endpoint}", "It goes on where it stopped.")


@router.post(f"{PATH}/rotate")
async def rotate(page: pages.Administering, endpoint: EndpointId) -> Response:
    return await _show_secret(page, await page.runtime.write(endpoints.rotate, page.who, endpoint))


@router.post(f"{PATH}/delete")
async def delete(page: pages.Administering, endpoint: EndpointId) -> Response:
    await page.runtime.write(endpoints.delete, page.who, endpoint)
    return pages.go_to("/webhooks", "Deleted the endpoint.")


async def _show_secret(page: pages.PageRequest, endpoint: endpoints.WithSecret) -> Response:
    then = f"/webhooks/{endpoint['id']}"
    return await page.show(
        "secret.html", what="The signing secret", secret=endpoint["secret"], then=then
    )


async def _listing(page: pages.PageRequest, typed: FormValues, refusal: Problem | None) -> Response:
    return await page.show(
        "webhooks.html",
        refusal.status if refusal else 200,
        endpoints=await page.runtime.read(endpoints.describe, page.who),
        types=list(EventType),
        sources=visibility.sources(page.runtime.settings, page.who),
        typed=typed,
        refusal=refusal,
    )
