"""Keys, and what operators do to them."""

from typing import Annotated

from fastapi import Query, Request, Response
from pydantic import Field
from typing_extensions import TypedDict

from broker.api import lists, problems, routing
from broker.api.auth import Approver, Reader
from broker.api.routing import INSTANCE, AddressInPath, Json, TheRuntime
from broker.keys import actions, adoption, listing, views
from broker.keys.actions import KeyAddress
from broker.keys.reasons import Reason
from broker.model import Action
from broker.runtime import queries

router = routing.router("Keys")


class NamedKey(queries.Request):
    fingerprint: queries.Fingerprint
    """The key that you saw. If the guest has swapped in another, that one is left alone."""


class ManyKeys(queries.Request):
    keys: list[KeyAddress] = Field(max_length=10_000)
    waive: frozenset[Reason] = frozenset()
    """When approving: a key that is held for any other reason is skipped."""


class Outcomes(TypedDict):
    keys: list[actions.Outcome]


class Adoption(queries.Request):
    keys: list[adoption.AcceptedKey] = Field(max_length=10_000)
    keep_ids: bool = False
    """Also adopt a key that matches under another id, keeping the master's id."""
    confirm: bool = False
    """Without it, nothing changes."""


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
    runtime: TheRuntime, who: Approver, address: AddressInPath, action: Action, key: NamedKey
) -> Response:
    """Approve, reject, ban or unban one key. Scope `approve`."""
    return Json(await runtime.write(actions.carry_out, who, address, action, key.fingerprint))


@router.post("/keys/{action}", response_model=Outcomes)
async def act_on_keys(
    runtime: TheRuntime, who: Approver, action: Action, many: ManyKeys
) -> Response:
    """The same for many keys, skipping those that the rules refuse. Scope `approve`."""
    return Json({"keys": await actions.carry_out_many(runtime, who, action, many.keys, many.waive)})


@router.post("/adoptions", response_model=Comparisons)
async def adopt_keys(runtime: TheRuntime, who: Approver, accepted: Adoption) -> Response:
    """Compare a master's keys with the VMs', and approve those that match. Scope `approve`."""
    if accepted.confirm:
        return Json({"keys": await adoption.adopt(runtime, who, accepted.keys, accepted.keep_ids)})
    return Json({"keys": await runtime.read(adoption.compare, who, accepted.keys)})
