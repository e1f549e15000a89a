"""Instances and their attributes."""

from typing import Annotated, Self

from fastapi import Path, Query, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import ConfigDict, Field, model_validator

from broker.api import lists, problems, routing
from broker.api.auth import Reader
from broker.api.routing import INSTANCE, AddressInPath, Json, TheRuntime
from broker.instances import listing, views, why
from broker.instances.refresh import Refresher
from broker.runtime import queries

router = routing.router("Instances")


class Refresh(queries.Request):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"project": "acme-prod", "zone": "europe-west1-c", "name": "web-1"}]
        }
    )

    minion_id: str | None = Field(None, max_length=253)
    """Ignored for a VM that has a pinned key and demands no proof."""
    project: queries.Project | None = None
    zone: queries.Name | None = None
    name: queries.Name | None = None

    @model_validator(mode="after")
    def _names_one_vm(self) -> Self:
        address = [self.project, self.zone, self.name]
        if not (all(address) if self.minion_id is None else not any(address)):
            raise ValueError("give either `minion_id`, or `project`, `zone` and `name`")
        return self


@router.get(INSTANCE, response_model=views.Instance)
async def get_instance(runtime: TheRuntime, who: Reader, address: AddressInPath) -> Response:
    """One VM, by name or instance id."""
    return Json(await runtime.read(listing.get, who, address))


@router.get("/instances", response_model=listing.InstanceList)
async def list_instances(
    request: Request, who: Reader, wanted: Annotated[listing.InstanceListing, Query()]
) -> Response:
    """The VMs that exist."""
    return await lists.answer(request, listing.page, who, wanted, "instances")


@router.get(
    INSTANCE + "/attributes/{namespace}/{key}",
    response_class=PlainTextResponse,
    responses=problems.documented({409: "The broker has no present value: `stale` or `oversized`"}),
)
async def get_attribute(
    runtime: TheRuntime,
    who: Reader,
    address: AddressInPath,
    namespace: Annotated[queries.Text, Path()],
    key: Annotated[queries.Text, Path()],
) -> str:
    """One value, byte for byte as the guest published it."""
    return await runtime.read(listing.attribute, who, address, f"{namespace}/{key}")


@router.get(INSTANCE + "/why", response_model=why.Why)
async def explain_instance(runtime: TheRuntime, who: Reader, address: AddressInPath) -> Response:
    """The chain from "selected by a source" to "ready", with a fix for what is broken."""
    return Json(await runtime.read(why.explain_at, who, address))


@router.get(
    "/why", response_model=why.Why, responses=problems.documented({409: "An ambiguous name"})
)
async def explain_name(
    runtime: TheRuntime, who: Reader, name: Annotated[why.VmName, Query()]
) -> Response:
    """The same chain, by name, minion id, address or PROJECT/ZONE/NAME, even for an unknown VM."""
    return Json(await runtime.read(why.explain_named, who, name))


@router.post("/refresh", status_code=202, response_class=Response)
async def refresh(request: Request, who: Reader, vm: Refresh) -> None:
    """Have a VM read now, ahead of its turn."""
    refresher: Refresher = request.app.state.refresher
    if vm.project and vm.zone and vm.name:
        await refresher.by_name(who, vm.project, vm.zone, vm.name)
    else:
        await refresher.by_minion_id(who, vm.minion_id or "")
