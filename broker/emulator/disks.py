"""Persistent disks and images, as far as creating a VM needs them. Every image exists."""

import time

from broker.emulator import bodies, errors
from broker.emulator.errors import Refusal
from broker.emulator.gate import Exchange
from broker.emulator.instance import Instance, new_id
from broker.emulator.resources import API, Json, absolute, fingerprint, present, timestamp
from broker.emulator.specs import Disk


def image(exchange: Exchange) -> Json:
    path = exchange.request.path_params
    name = path.get("image") or _newest_of(path["family"])
    link = f"{API}/projects/{exchange.call.project}/global/images/{name}"
    image = {"kind": "compute#image", "name": name, "status": "READY", "selfLink": link}
    return present(image | {"family": path.get("family")})


def _newest_of(family: str) -> str:
    return f"{family}-v20260101"


def insert(exchange: Exchange) -> str:
    body = bodies.NewDisk.parse(exchange.body)
    if _find(exchange, body.name):
        raise errors.already_exists(_path(exchange, body.name))
    _store(exchange, body)
    return _path(exchange, body.name)


def get(exchange: Exchange) -> Json:
    return _get(exchange, exchange.request.path_params["disk"])


def delete(exchange: Exchange) -> str:
    disk = get(exchange)
    path = _path(exchange, disk["name"])
    if users := disk.get("users"):
        message = f"The disk resource '{path}' is already being used by '{users[0]}'"
        raise Refusal(400, "resourceInUseByAnotherResource", message)
    del exchange.project.disks[exchange.call.zone, disk["name"]]
    return path


def resolve(
    exchange: Exchange, request: bodies.AttachedDisk, vm_name: str, earlier: list[Disk]
) -> Disk:
    """The disk that an attach request describes. If it names a disk, that must exist."""
    disk = request.as_disk(vm_name, earlier)
    if not request.source:
        return disk
    size = _get(exchange, bodies.last_part(request.source))["sizeGb"]
    return disk.model_copy(update={"size_gb": int(size)})


def initialize(exchange: Exchange, request: bodies.AttachedDisk, name: str) -> None:
    """Create the disk, if the request to attach it asks for a new one."""
    if request.type == "PERSISTENT" and not request.source:
        params = request.initialize_params
        fields = {"name": name, "sizeGb": params.disk_size_gb or 10, "type": params.disk_type}
        rest = params.as_sent("disk_name", "disk_size_gb", "disk_type")
        _store(exchange, bodies.NewDisk.model_validate(rest | fields))


def _path(exchange: Exchange, name: str) -> str:
    return f"{exchange.zone_path}/disks/{name}"


def _store(exchange: Exchange, disk: bodies.NewDisk) -> None:
    exchange.project.disks[exchange.call.zone, disk.name] = _resource(exchange, disk)


def _get(exchange: Exchange, name: str) -> Json:
    if disk := _find(exchange, name):
        return disk
    raise errors.not_found(_path(exchange, name))


def _find(exchange: Exchange, name: str) -> Json | None:
    uses: list[tuple[Instance, Disk]] = [
        (instance, disk)
        for instance in exchange.project.ordered
        if instance.zone == exchange.call.zone
        for disk in instance.disks
        if disk.type == "PERSISTENT" and instance.disk_name(disk) == name
    ]
    resource = exchange.project.disks.get((exchange.call.zone, name))
    if resource is None and uses:  # it came through the control API
        fields = {"name": name, "sizeGb": uses[0][1].size_gb}
        resource = _resource(exchange, bodies.NewDisk.model_validate(fields))
    return resource and present(resource | {"users": [f"{API}/{vm.path}" for vm, _ in uses]})


def _resource(exchange: Exchange, disk: bodies.NewDisk) -> Json:
    zone, sent = f"{API}/{exchange.zone_path}", disk.as_sent()
    images, _, family = disk.source_image.partition("/family/")
    source = f"{images}/{_newest_of(family)}" if family else disk.source_image
    return sent | {
        "kind": "compute#disk",
        "id": new_id(),
        "creationTimestamp": timestamp(time.time()),
        "status": "READY",
        "zone": zone,
        "sizeGb": str(disk.size_gb),
        "type": f"{zone}/diskTypes/{bodies.last_part(disk.type)}",
        "sourceImage": source and absolute(source, exchange.call.project),
        "labelFingerprint": fingerprint(sent.get("labels")),
        "physicalBlockSizeBytes": "4096",
        "selfLink": f"{zone}/disks/{disk.name}",
    }
