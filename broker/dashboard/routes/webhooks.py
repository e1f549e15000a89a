"""Webhook endpoints and their attempt logs."""

from typing import Annotated

from fastapi import Form, Response
from pydantic import BaseModel, Field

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
ATTEMPTS_SHOWN = 20
_EDITABLE = ("url", "description", "types", "sources")


class FormValues(BaseModel):
    url: str = ""
    description: str = ""
    types: list[str] = []
    sources: list[str] = []
    note: str = ""


class EditValues(FormValues):
    # The fields as the page showed them, in JSON. Only what differs from them is saved, so that
    # one operator's edit doesn't undo another's.
    shown: str = Field("{}", exclude=True)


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
    wanted = page.filters(AttemptListing).model_copy(update={"limit": ATTEMPTS_SHOWN + 1})
    attempts = await page.runtime.read(endpoints.attempt_log, page.who, endpoint, wanted)
    return await page.show(
        "webhook.html",
        endpoint=await page.runtime.read(endpoints.get, page.who, endpoint),
        attempts=attempts[:ATTEMPTS_SHOWN],
        older=attempts[-2]["number"] if len(attempts) > ATTEMPTS_SHOWN else None,
        wanted=wanted,
    )


@router.get(f"{PATH}/edit")
async def show_editor(page: pages.Administering, endpoint: EndpointId) -> Response:
    now = await page.runtime.read(endpoints.get, page.who, endpoint)
    shown = FormValues.model_validate({name: value for name, value in now.items() if value})
    typed = EditValues(**shown.model_dump(), shown=shown.model_dump_json())
    return await _form(page, "webhook_edit.html", typed, None, endpoint_id=endpoint, live=False)


@router.post(f"{PATH}/edit")
async def edit(
    page: pages.Administering, endpoint: EndpointId, typed: Annotated[EditValues, Form()]
) -> Response:
    try:
        with pages.refusing_malformed():
            shown = FormValues.model_validate_json(typed.shown)
            given = {name: getattr(typed, name) for name in (*_EDITABLE, "note")}
            changed = {name: v or None for name, v in given.items() if v != getattr(shown, name)}
            wanted = endpoints.Edit.model_validate(changed)
        await endpoints.edit(page.runtime, page.who, endpoint, wanted)
    except Problem as refusal:
        return await _form(page, "webhook_edit.html", typed, refusal, endpoint_id=endpoint)
    return pages.go_to(f"/webhooks/{endpoint}", "Saved. It keeps its place and its secret.")


@router.post(f"{PATH}/test")
async def send_test(page: pages.Administering, endpoint: EndpointId) -> Response:
    attempt = await endpoints.send_test(page.runtime, page.who, endpoint)
    toast = "The test event arrived." if attempt["ok"] else f"The test failed. {attempt['error']}"
    return pages.go_to(f"/webhooks/{endpoint}", toast)


@router.post(f"{PATH}/replay")
async def replay(
    page: pages.Administering,
    endpoint: EndpointId,
    after: Annotated[queries.Revision, Form()],
    note: pages.Note = None,
) -> Response:
    replayed = await page.runtime.write(endpoints.replay, page.who, endpoint, after, note)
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
async def rotate(
    page: pages.Administering, endpoint: EndpointId, note: pages.Note = None
) -> Response:
    rotated = await page.runtime.write(endpoints.rotate, page.who, endpoint, note)
    return await _show_secret(page, rotated)


@router.post(f"{PATH}/delete")
async def delete(
    page: pages.Administering, endpoint: EndpointId, note: pages.Note = None
) -> Response:
    await page.runtime.write(endpoints.delete, page.who, endpoint, note)
    return pages.go_to("/webhooks", "Deleted the endpoint.")


async def _show_secret(page: pages.PageRequest, endpoint: endpoints.WithSecret) -> Response:
    then = f"/webhooks/{endpoint['id']}"
    return await page.show(
        "secret.html", what="The signing secret", secret=endpoint["secret"], then=then
    )


async def _listing(page: pages.PageRequest, typed: FormValues, refusal: Problem | None) -> Response:
    listed = await page.runtime.read(endpoints.describe, page.who)
    return await _form(page, "webhooks.html", typed, refusal, endpoints=listed)


async def _form(
    page: pages.PageRequest,
    template: str,
    typed: FormValues,
    refusal: Problem | None,
    **values: object,
) -> Response:
    return await page.show(
        template,
        refusal.status if refusal else 200,
        types=list(EventType),
        sources=[source.name for source in visibility.sources(page.runtime.settings, page.who)],
        typed=typed,
        refusal=refusal,
        **values,
    )
