"""The control API: the routes by which a test does what Google, an operator or a guest would.

Its calls are never delayed, limited, failed or logged. Every route is a coroutine, which keeps the
cloud on one thread.
"""

from typing import Annotated, Any

import orjson
from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from broker.emulator.cloud import Cloud
from broker.emulator.errors import Refusal, explain
from broker.emulator.gate import Gate
from broker.emulator.identity import Signer
from broker.emulator.instance import Instance
from broker.emulator.resources import instance_resource
from broker.emulator.settings import Settings
from broker.emulator.specs import (
    Call,
    CallQuery,
    Change,
    Disk,
    Fault,
    InstanceRef,
    InstanceSpec,
    PortNumber,
    Publication,
    Text,
    TokenSpec,
)

router = APIRouter()
VM = "/instances/{project}/{zone}/{vm}"


def create_app(gate: Gate, signer: Signer) -> FastAPI:
    # The interactive pages would load their scripts from another host.
    app = FastAPI(title="Compute emulator control", docs_url=None, redoc_url=None)
    app.state.gate, app.state.signer = gate, signer
    app.include_router(router)
    app.exception_handler(Refusal)(_refuse)
    app.exception_handler(RequestValidationError)(_refuse_malformed)
    return app


async def _refuse(_: Request, refusal: Refusal) -> Response:
    return JSONResponse({"detail": refusal.message}, refusal.status)


async def _refuse_malformed(_: Request, error: RequestValidationError) -> Response:
    detail = explain(error.errors())
    if isinstance(error.body, bytes):
        detail = "The body must be JSON, sent with 'Content-Type: application/json'."
    return JSONResponse({"detail": detail}, 422)


async def _gate(request: Request) -> Gate:
    gate: Gate = request.app.state.gate
    return gate


TheGate = Annotated[Gate, Depends(_gate)]


async def _cloud(gate: TheGate) -> Cloud:
    return gate.cloud


TheCloud = Annotated[Cloud, Depends(_cloud)]


async def _instance(cloud: TheCloud, project: str, zone: str, vm: str) -> Instance:
    return cloud.get(project, zone, vm)


TheInstance = Annotated[Instance, Depends(_instance)]


def _ref(instance: Instance) -> InstanceRef:
    return InstanceRef(instance.project, instance.zone, instance.name, instance.id)


@router.post("/instances", status_code=201)
async def create(cloud: TheCloud, specs: list[InstanceSpec]) -> list[InstanceRef]:
    return [_ref(instance) for instance in cloud.create(specs)]


@router.get("/instances")
async def instances(cloud: TheCloud, project: str | None = None) -> list[InstanceRef]:
    return [_ref(instance) for instance in cloud.instances(project)]


@router.get(VM)
async def describe(cloud: TheCloud, instance: TheInstance) -> dict[str, Any]:
    return instance_resource(instance, cloud.settings)


@router.patch(VM)
async def change(cloud: TheCloud, instance: TheInstance, change: Change) -> InstanceRef:
    cloud.change(instance, change)
    return _ref(instance)


@router.delete(VM, status_code=204)
async def delete(cloud: TheCloud, instance: TheInstance) -> None:
    cloud.delete(instance)


@router.post(VM + "/reboot", status_code=204)
async def reboot(cloud: TheCloud, instance: TheInstance) -> None:
    cloud.reboot(instance)


@router.post(VM + "/recreate")
async def recreate(cloud: TheCloud, instance: TheInstance, keep_id: bool = False) -> InstanceRef:
    return _ref(cloud.recreate(instance, keep_id))


@router.post(VM + "/disks", status_code=204)
async def attach_disk(instance: TheInstance, disk: Disk) -> None:
    instance.attach(disk)


@router.delete(VM + "/disks", status_code=204)
async def detach_disk(instance: TheInstance, device_name: str) -> None:
    instance.detach(device_name)


@router.get(VM + "/attributes")
async def attributes(instance: TheInstance) -> dict[str, str]:
    return {path: attribute.text for path, attribute in instance.attributes().items()}


@router.put(VM + "/attributes", status_code=204)
async def publish(cloud: TheCloud, instance: TheInstance, path: str, request: Request) -> None:
    """The request's body is the value."""
    instance.require_attributes_enabled()
    cloud.publish(instance, path, await request.body())


@router.delete(VM + "/attributes", status_code=204)
async def unpublish(cloud: TheCloud, instance: TheInstance, path: str) -> None:
    instance.require_attributes_enabled()
    cloud.unpublish(instance, path)


@router.get(VM + "/serial")
async def serial_output(instance: TheInstance, port: PortNumber = 4) -> str:
    contents, _, _ = instance.serial_output(port)
    return contents


@router.post(VM + "/serial", status_code=204)
async def write_serial(
    cloud: TheCloud, instance: TheInstance, request: Request, port: PortNumber = 4
) -> None:
    """The request's body is what the guest writes."""
    cloud.write_serial(instance, port, await request.body())


@router.get("/publications")
async def publications(cloud: TheCloud, project: str | None = None) -> list[Publication]:
    return [
        Publication(attribute.published_at, vm.project, vm.zone, vm.name, vm.id, path)
        for vm in cloud.instances(project)
        for path, attribute in vm.attributes().items()
    ]


@router.put("/projects/{project}/metadata", status_code=204)
async def set_project_metadata(cloud: TheCloud, project: str, metadata: dict[Text, Text]) -> None:
    cloud.set_project_metadata(project, metadata)


@router.post("/faults", status_code=201)
async def add_fault(gate: TheGate, fault: Fault) -> int:
    return gate.add_fault(fault)


@router.delete("/faults", status_code=204)
async def clear_faults(gate: TheGate, only: int | None = None) -> None:
    gate.clear_faults(only)


@router.patch("/settings")
async def configure(cloud: TheCloud, changes: Settings) -> Settings:
    """Only the settings that are given change."""
    cloud.configure(changes.model_dump(exclude_unset=True))
    return cloud.settings


@router.get("/calls", response_model=list[Call])
async def calls(gate: TheGate, query: Annotated[CallQuery, Query()]) -> Response:
    return Response(orjson.dumps(gate.calls(query)), media_type="application/json")


@router.post("/tokens")
async def mint_token(request: Request, spec: TokenSpec) -> str:
    signer: Signer = request.app.state.signer
    return (signer.id_token if spec.kind == "id" else signer.iap_assertion)(spec.claims)
