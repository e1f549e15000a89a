"""Keys, and what operators do to them."""

from typing import Annotated, TypedDict

from fastapi import Query, Request, Response

from broker.api import lists, problems, routing
from broker.api.auth import Approver, Reader
from broker.api.routing import INSTANCE, AddressInPath, Json, TheRuntime
from broker.keys import actions, adoption, listing, pauses, previews, views
from broker.model import Action
from broker.runtime import queries

router = routing.router("Keys")


class ConfirmedBatch(actions.Batch):
    confirmation: queries.Text | None = None
    """From a preview. If that would now differ, nothing is done."""


class UnreadVms(TypedDict):
    unread: list[adoption.Unread]


class Comparisons(TypedDict):
    keys: list[adoption.Comparison]


@router.get("/keys", response_model=listing.KeyList)
async def list_keys(
    request: Request, who: Reader, wanted: Annotated[listing.KeyListing, Query()]
) -> Response:
    """Approved keys, unless `state` says otherwise."""
    return await lists.answer(request, listing.page, who, wanted, "keys")


@router.post(
    INSTANCE + "/key/{action}",
    response_model=views.Key,
    responses=problems.documented({409: "The VM has no such key, or the trust rules refuse"}),
)
async def act_on_key(
    runtime: TheRuntime,
    who: Approver,
    address: AddressInPath,
    action: Action,
    key: actions.NamedKey,
) -> Response:
    """Approve, reject, ban or unban one key. Scope `approve`."""
    return Json(await actions.carry_out_one(runtime, who, address, action, key))


@router.post("/keys/{action}/preview", response_model=previews.Preview)
async def preview_action(
    runtime: TheRuntime, who: Approver, action: Action, batch: actions.Batch
) -> Response:
    """All that an action on these keys would do, on other VMs too. Scope `approve`."""
    return Json(await runtime.read(previews.preview, who, action, batch))


@router.post(
    "/keys/{action}",
    response_model=actions.Result,
    responses=problems.documented({409: "Something has changed since the preview"}),
)
async def act_on_keys(
    runtime: TheRuntime, who: Approver, action: Action, batch: ConfirmedBatch
) -> Response:
    """Approve, reject, ban or unban many keys, skipping those that are refused. Scope `approve`."""
    if batch.confirmation:
        return Json(await previews.confirm(runtime, who, action, batch, batch.confirmation))
    return Json(await actions.carry_out(runtime, who, action, batch))


@router.post("/adoptions", response_model=Comparisons)
async def adopt_keys(runtime: TheRuntime, who: Approver, accepted: adoption.Adoption) -> Response:
    """Compare a master's keys with the VMs', and approve those that match. Scope `approve`."""
    return Json({"keys": await adoption.adopt(runtime, who, accepted)})


@router.post("/adoptions/reads", response_model=UnreadVms)
async def read_vms(runtime: TheRuntime, who: Approver, reads: adoption.Reads) -> Response:
    """Read up to 50 VMs now, and answer within 30 s with those that failed. Scope `approve`."""
    return Json({"unread": await adoption.read_now(runtime, who, reads)})


@router.post("/sources/{name}/pause", response_model=pauses.PauseResult)
async def pause_source(
    runtime: TheRuntime, who: Approver, name: queries.Text, body: queries.Noted | None = None
) -> Response:
    """Hold the source's new keys instead of approving them. Scope `approve`."""
    return Json(await pauses.set_paused(runtime, who, name, True, body.note if body else None))


@router.post("/sources/{name}/resume", response_model=pauses.PauseResult)
async def resume_source(
    runtime: TheRuntime, who: Approver, name: queries.Text, body: queries.Noted | None = None
) -> Response:
    """Approve the keys that only the pause has held, and new ones again. Scope `approve`."""
    return Json(await pauses.set_paused(runtime, who, name, False, body.note if body else None))
