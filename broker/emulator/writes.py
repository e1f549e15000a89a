"""The Compute API's routes that create, change and delete VMs, as Terraform's provider uses them.

Each takes effect at once, so its operation is already done.
"""

import uuid
from collections.abc import Callable
from typing import Any

from starlette.routing import Route

from broker.emulator import bodies, disks, errors
from broker.emulator.errors import Refusal
from broker.emulator.gate import Exchange, Gate
from broker.emulator.instance import Instance, region_of
from broker.emulator.reads import INSTANCE
from broker.emulator.replies import route
from broker.emulator.resources import API, Json, absolute, instance_resource, metadata_resource
from broker.emulator.specs import Disk, InstanceSpec

ZONE = "/zones/{zone}"
LINKS = ("machineType", "network", "subnetwork")
Update = Callable[[Exchange, Instance], None]


def routes(gate: Gate) -> list[Route]:
    operations: dict[str, Json] = {}

    def operation(exchange: Exchange) -> Json:
        return operations.get(exchange.request.path_params["operation"]) or _operation(exchange)

    def write(verb: str, path: str, method: str, apply: Callable[[Exchange], str]) -> Route:
        def handle(exchange: Exchange) -> Json:
            target = f"{API}/{apply(exchange)}"
            done = _operation(exchange) | {"operationType": method, "targetLink": target}
            operations[done["name"]] = done
            return done

        return route(gate, verb, path, method, handle)

    def update(name: str, change: Update) -> Route:
        def apply(exchange: Exchange) -> str:
            instance = exchange.instance()
            change(exchange, instance)
            instance.touch()
            return instance.path

        return write("POST", f"{INSTANCE}/{name}", "update", apply)

    return [
        write("POST", ZONE + "/instances", "insert", _insert),
        write("DELETE", INSTANCE, "delete", _delete),
        update("setLabels", _set_labels),
        update("setMetadata", _set_metadata),
        update("setTags", _set_tags),
        update("setMachineType", _set_machine_type),
        update("setServiceAccount", _set_service_account),
        update("addAccessConfig", _add_access_config),
        update("attachDisk", _attach_disk),
        update("detachDisk", _detach_disk),
        update("stop", lambda exchange, vm: exchange.cloud.set_status(vm, "TERMINATED")),
        update("start", lambda exchange, vm: exchange.cloud.set_status(vm, "RUNNING")),
        update("reset", lambda exchange, vm: exchange.cloud.reboot(vm)),
        update("resume", lambda _, instance: instance.set_status("RUNNING")),
        write("POST", ZONE + "/disks", "other", disks.insert),
        write("DELETE", ZONE + "/disks/{disk}", "other", disks.delete),
        route(gate, "GET", ZONE + "/disks/{disk}", "other", disks.get),
        route(gate, "GET", "/global/images/{image}", "other", disks.image),
        route(gate, "GET", "/global/images/family/{family}", "other", disks.image),
        route(gate, "GET", "", "other", _project),
        route(gate, "GET", ZONE, "other", _zone),
        route(gate, "GET", ZONE + "/operations/{operation}", "other", operation),
        route(gate, "POST", ZONE + "/operations/{operation}/wait", "other", operation),
    ]


def _project(exchange: Exchange) -> Json:
    metadata = metadata_resource(exchange.project.metadata)
    name = exchange.call.project
    return {"kind": "compute#project", "name": name, "commonInstanceMetadata": metadata}


def _zone(exchange: Exchange) -> Json:
    zone = exchange.request.path_params["zone"]
    return {
        "kind": "compute#zone",
        "name": zone,
        "status": "UP",
        "region": f"{API}/projects/{exchange.call.project}/regions/{region_of(zone)}",
        "selfLink": f"{API}/{exchange.zone_path}",
    }


def _operation(exchange: Exchange) -> Json:
    name = exchange.request.path_params.get("operation", f"operation-{uuid.uuid4()}")
    return {
        "kind": "compute#operation",
        "name": name,
        "zone": f"{API}/{exchange.zone_path}",
        "status": "DONE",
        "progress": 100,
        "selfLink": f"{API}/{exchange.zone_path}/operations/{name}",
    }


def _insert(exchange: Exchange) -> str:
    body = bodies.NewInstance.parse(exchange.body)
    attached: list[Disk] = []
    for disk in body.disks:
        attached.append(disks.resolve(exchange, disk, body.name, attached))
    spec = InstanceSpec(
        **exchange.request.path_params,
        name=body.name,
        hostname=body.hostname,
        labels=body.labels,
        metadata=body.metadata.as_dict(),
        guest_attributes=None,
        service_account=body.service_accounts[0].email if body.service_accounts else None,
        disks=tuple(attached),
    )
    [instance] = exchange.cloud.create([spec])
    for request, made in zip(body.disks, attached, strict=True):
        disks.initialize(exchange, request, instance.disk_name(made))
    sent = body.as_sent("name", "labels", "metadata", "disks", "params")
    instance.echoed = _as_stored(sent, instance.project)
    return instance.path


def _as_stored(sent: Any, project: str) -> Any:
    """Google drops nulls, and turns each reference to another resource into a full link."""
    if isinstance(sent, list):
        return [_as_stored(item, project) for item in sent if item is not None]
    if not isinstance(sent, dict):
        return sent
    return {
        name: absolute(str(value), project) if name in LINKS else _as_stored(value, project)
        for name, value in sent.items()
        if value not in (None, "")
    }


def _delete(exchange: Exchange) -> str:
    instance = exchange.instance()
    if instance.echoed.get("deletionProtection"):
        raise errors.invalid("resource", instance.path, "It is protected against deletion.")
    exchange.cloud.delete(instance)
    return instance.path


def _require_fingerprint(given: str, exchange: Exchange, what: str) -> None:
    resource = instance_resource(exchange.instance(), exchange.cloud.settings)
    current = resource["labelFingerprint"] if what == "labels" else resource[what]["fingerprint"]
    # The field holds bytes, which JSON may spell in either alphabet of base64.
    if given.replace("-", "+").replace("_", "/") != current:
        message = f"Supplied fingerprint does not match current {what} fingerprint."
        raise Refusal(412, "conditionNotMet", message)


def _require_stopped(instance: Instance) -> None:
    if instance.status != "TERMINATED":
        raise errors.not_ready(instance.path)


def _set_labels(exchange: Exchange, instance: Instance) -> None:
    body = bodies.Labels.parse(exchange.body)
    _require_fingerprint(body.label_fingerprint, exchange, "labels")
    instance.labels = body.labels


def _set_metadata(exchange: Exchange, instance: Instance) -> None:
    body = bodies.Metadata.parse(exchange.body)
    _require_fingerprint(body.fingerprint, exchange, "metadata")
    instance.metadata = body.as_dict()


def _set_tags(exchange: Exchange, instance: Instance) -> None:
    body = bodies.Tags.parse(exchange.body)
    _require_fingerprint(body.fingerprint, exchange, "tags")
    instance.echoed["tags"] = body.as_sent()


def _set_machine_type(exchange: Exchange, instance: Instance) -> None:
    _require_stopped(instance)
    link = bodies.MachineType.parse(exchange.body).machine_type
    instance.echoed["machineType"] = absolute(link, instance.project)


def _set_service_account(exchange: Exchange, instance: Instance) -> None:
    _require_stopped(instance)
    body = bodies.ServiceAccount.parse(exchange.body)
    instance.set_service_account(body.email or None)
    instance.echoed["serviceAccounts"] = [body.as_sent()]


def _add_access_config(exchange: Exchange, instance: Instance) -> None:
    first, *others = instance.echoed.get("networkInterfaces") or [{}]
    added = {"accessConfigs": [bodies.Body.parse(exchange.body).as_sent()]}
    instance.echoed["networkInterfaces"] = [first | added, *others]


def _attach_disk(exchange: Exchange, instance: Instance) -> None:
    request = bodies.AttachedDisk.parse(exchange.body)
    disk = disks.resolve(exchange, request, instance.name, list(instance.disks))
    instance.attach(disk)
    disks.initialize(exchange, request, instance.disk_name(disk))


def _detach_disk(exchange: Exchange, instance: Instance) -> None:
    instance.detach(exchange.request.query_params.get("deviceName", ""))
