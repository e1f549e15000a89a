"""SSH host keys."""

from functools import partial
from typing import Annotated

from fastapi import Query, Request, Response
from fastapi.responses import PlainTextResponse

from broker.api import lists, problems, routing
from broker.api.auth import Approver, Reader
from broker.api.routing import INSTANCE, AddressInPath, Json, TheRuntime
from broker.ssh import hosts, known_hosts, pins, views

router = routing.router("SSH")


@router.get("/known_hosts", response_class=PlainTextResponse)
async def get_known_hosts(
    request: Request, who: Reader, wanted: Annotated[known_hosts.Wanted, Query()]
) -> Response:
    """The host keys in OpenSSH's format, under the names and addresses that Compute gives."""
    render = partial(known_hosts.render, who=who, wanted=wanted)
    return await lists.stream(request, render, known_hosts.Place(), "text/plain")


@router.get("/host_keys", response_model=hosts.HostList)
async def list_host_keys(
    request: Request, who: Reader, wanted: Annotated[hosts.HostListing, Query()]
) -> Response:
    """Each VM with its host keys, if any, and the facts that an inventory needs."""
    return await lists.answer(request, hosts.page, who, wanted, "host_keys")


@router.get(INSTANCE + "/host-keys", response_model=views.HostKeys)
async def get_host_keys(runtime: TheRuntime, who: Reader, address: AddressInPath) -> Response:
    """One VM's host keys, and any change that awaits an operator."""
    return Json(await runtime.read(hosts.get, who, address))


@router.post(
    INSTANCE + "/host-keys/accept",
    response_model=views.HostKeys,
    responses=problems.documented({409: "Nothing has changed, or not to the keys named"}),
)
async def accept_host_keys(
    runtime: TheRuntime, who: Approver, address: AddressInPath, given: pins.Acceptance
) -> Response:
    """Pin the changed host keys in place of the old ones. Scope `approve`."""
    return Json(await runtime.write(pins.accept, who, address, given))
