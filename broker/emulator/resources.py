"""A VM as the Compute API shows it."""

import base64
import hashlib
from datetime import datetime, timedelta, timezone
from typing import Any

import orjson

from broker.emulator.instance import Instance, region_of
from broker.emulator.settings import Settings
from broker.emulator.specs import Disk

# Links name Google's host, as the real ones do: a client must not follow them.
API = "https://www.googleapis.com/compute/v1"
PACIFIC = timezone(timedelta(hours=-8))
SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]

Json = dict[str, Any]


def timestamp(at: float | None) -> str | None:
    if at is None:
        return None
    return datetime.fromtimestamp(at, PACIFIC).isoformat(timespec="milliseconds")


def fingerprint(value: object) -> str:
    return base64.b64encode(hashlib.blake2b(orjson.dumps(value), digest_size=8).digest()).decode()


def absolute(link: str, project: str) -> str:
    """Requests may give a resource's full link, or leave out the host or the project too."""
    _, found, path = link.partition("projects/")
    return f"{API}/projects/{path if found else f'{project}/{link}'}"


def present(fields: Json) -> Json:
    """Google leaves out what is unset or empty."""
    return {name: value for name, value in fields.items() if value or value in (0, False)}


def metadata_resource(metadata: dict[str, str]) -> Json:
    items = [{"key": key, "value": value} for key, value in metadata.items()]
    return present({"kind": "compute#metadata", "fingerprint": fingerprint(items), "items": items})


def _metadata_with_script(instance: Instance, size: int) -> Json:
    """A large fleet is slow to make if each VM's start-up script has to be sent and stored."""
    resource = metadata_resource(instance.metadata)
    if size and "startup-script" not in instance.metadata:
        script = {"key": "startup-script", "value": "#" * size}
        resource["items"] = [*resource.get("items", ()), script]
    return resource


def instance_resource(instance: Instance, settings: Settings) -> Json:
    project = f"{API}/projects/{instance.project}"
    zone = f"{project}/zones/{instance.zone}"
    echoed = instance.echoed
    tags = echoed.get("tags", {}).get("items")
    scopes = (echoed.get("serviceAccounts") or [{}])[0].get("scopes", SCOPES)
    account = instance.service_account
    interface = {
        "kind": "compute#networkInterface",
        "network": f"{project}/global/networks/default",
        "subnetwork": f"{project}/regions/{region_of(instance.zone)}/subnetworks/default",
        "networkIP": instance.internal_ip,
        "stackType": "IPV4_ONLY",
    }
    defaults = {
        "kind": "compute#instance",
        "machineType": f"{zone}/machineTypes/e2-small",
        "cpuPlatform": "Intel Broadwell",
        "canIpForward": False,
        "deletionProtection": False,
        "scheduling": {
            "onHostMaintenance": "MIGRATE",
            "automaticRestart": True,
            "preemptible": False,
            "provisioningModel": "STANDARD",
        },
    }
    kept = {
        "id": instance.id,
        "name": instance.name,
        "zone": zone,
        "status": instance.status,
        "hostname": instance.hostname,
        "creationTimestamp": timestamp(instance.created_at),
        "lastStartTimestamp": timestamp(instance.started_at),
        "lastStopTimestamp": timestamp(instance.stopped_at),
        "lastSuspendedTimestamp": timestamp(instance.suspended_at),
        "labels": instance.labels,
        "labelFingerprint": fingerprint(instance.labels),
        "tags": present({"items": tags, "fingerprint": fingerprint(tags)}),
        "metadata": _metadata_with_script(instance, settings.script_bytes),
        "serviceAccounts": account and [{"email": account, "scopes": scopes}],
        "networkInterfaces": [
            interface | {"name": f"nic{index}"} | given
            for index, given in enumerate(echoed.get("networkInterfaces") or [{}])
        ],
        "disks": [_disk(instance, disk, index, zone) for index, disk in enumerate(instance.disks)],
        "resourceStatus": {"effectiveInstanceMetadata": _effective_metadata(instance, settings)},
        "fingerprint": fingerprint([instance.id, instance.version]),
        "selfLink": f"{API}/{instance.path}",
    }
    return present(defaults | echoed | kept)


def _disk(instance: Instance, disk: Disk, index: int, zone: str) -> Json:
    persistent = disk.type == "PERSISTENT"
    return present(
        {
            "kind": "compute#attachedDisk",
            "type": disk.type,
            "mode": disk.mode,
            "source": f"{zone}/disks/{instance.disk_name(disk)}" if persistent else None,
            "deviceName": disk.device_name,
            "index": index,
            "boot": disk.boot,
            "autoDelete": disk.auto_delete,
            "interface": disk.interface,
            "diskSizeGb": str(disk.size_gb),
        }
    )


def _effective_metadata(instance: Instance, settings: Settings) -> Json:
    unset = False if settings.unset_effective_metadata == "false" else None
    enabled = instance.attributes_enabled
    container = "gce-container-declaration" in instance.metadata
    return present(
        {
            "vmDnsSettingMetadataValue": "ZonalOnly",
            "enableGuestAttributesMetadataValue": unset if enabled is None else enabled,
            "gceContainerDeclarationMetadataValue": container or unset,
        }
    )
