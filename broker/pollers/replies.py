"""What is asked of Compute about VMs, and its replies as plain values."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

import orjson
from google.cloud import compute_v1
from google.protobuf.json_format import ParseDict, ParseError

from broker.instances.facts import Facts
from broker.model import NAME_PATTERN, instance_ref
from broker.pollers import faults

BRIEF_FIELDS = "id,name,status,fingerprint"
ALL_FIELDS = (
    f"{BRIEF_FIELDS},labels,creationTimestamp,lastStartTimestamp,serviceAccounts/email,"
    "networkInterfaces/networkIP,disks(deviceName,type,boot),metadata/items,"
    "resourceStatus/effectiveInstanceMetadata"
)


def mark(zone: str, instance_id: str, name: str, status: str, etag: str) -> str:
    """All that a routine listing says of a VM, so that one look-up tells whether it is news."""
    return f"{zone} {instance_id} {name} {status} {etag}"


class Listed(NamedTuple):
    mark: str
    ref: str
    zone: str
    instance_id: str
    name: str
    status: str
    etag: str
    # Only in a detailed listing.
    facts: Facts | None


class Page(NamedTuple):
    project: str
    marks: list[str]
    facts: dict[str, Facts]
    unreachable: set[str]
    next_token: str

    @property
    def instances(self) -> list[Listed]:
        return list(map(self.listed, self.marks))

    def listed(self, mark: str) -> Listed:
        zone, instance_id, name, status, etag = mark.split(" ", 4)
        ref = instance_ref(self.project, zone, instance_id)
        return Listed(mark, ref, zone, instance_id, name, status, etag, self.facts.get(mark))


def listing_mask(*, detailed: bool) -> str:
    fields = ALL_FIELDS if detailed else BRIEF_FIELDS
    return f"items/*/instances({fields}),items/*/warning/code,unreachables,nextPageToken"


def page(project: str, body: bytes, *, detailed: bool) -> Page:
    """Raises ParseError for what is not a listing."""
    try:
        listing = orjson.loads(body)
        unreachable = set(map(_zone_or_all, listing.get("unreachables", ())))
        whole = Page(project, [], {}, unreachable, listing.get("nextPageToken", ""))
        for scope, found in listing.get("items", {}).items():
            zone, vms = scope.removeprefix("zones/"), found.get("instances", ())
            if found.get("warning", {}).get("code") in ("UNREACHABLE", "PARTIAL_SUCCESS"):
                unreachable.add(_zone_or_all(scope))
            marks = [
                mark(zone, vm["id"], vm["name"], vm.get("status", ""), vm.get("fingerprint", ""))
                for vm in vms
            ]
            whole.marks.extend(marks)
            if detailed:
                described = (facts(project, zone, _message(vm)) for vm in vms)
                whole.facts.update(zip(marks, described, strict=True))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ParseError from error
    return whole


def facts(project: str, zone: str, vm: Any) -> Facts:
    # Metadata can hold secrets, so nothing else of it leaves this function.
    metadata = {item.key: item.value for item in vm.metadata.items}
    created_at = datetime.fromisoformat(vm.creation_timestamp)
    started = vm.last_start_timestamp
    return Facts(
        project=project,
        zone=zone,
        instance_id=str(vm.id),
        name=vm.name,
        status=vm.status,
        etag=vm.fingerprint,
        labels=dict(sorted(vm.labels.items())),
        created_at=created_at.astimezone(UTC),
        started_at=(datetime.fromisoformat(started) if started else created_at).astimezone(UTC),
        service_account=next((account.email.lower() for account in vm.service_accounts), None),
        attributes_enabled=_attributes_enabled(vm, metadata),
        group=_last_name(metadata.get("created-by", ""), "instanceGroupManagers"),
        template=_last_name(metadata.get("instance-template", ""), "instanceTemplates"),
        container_image=_container_image(metadata),
        internal_ip=next((nic.network_i_p for nic in vm.network_interfaces), None) or None,
        disks=[{"device_name": d.device_name, "type": d.type_, "boot": d.boot} for d in vm.disks],
    )


def _message(vm: dict[str, Any]) -> Any:
    return ParseDict(vm, compute_v1.Instance.pb()(), ignore_unknown_fields=True)


def _zone_or_all(scope: str) -> str:
    zone = scope.rpartition("/")[2]
    return zone if re.fullmatch(r"[a-z]+-[a-z]+\d+-[a-z0-9]+", zone) else faults.ANY_ZONE


def _attributes_enabled(vm: Any, metadata: Mapping[str, str]) -> bool | None:
    effective = vm.resource_status.effective_instance_metadata
    if effective.HasField("enable_guest_attributes_metadata_value"):
        return bool(effective.enable_guest_attributes_metadata_value)
    own = metadata.get("enable-guest-attributes")
    return None if own is None else own.strip().lower() in ("true", "y", "yes", "1")


def _last_name(url: str, collection: str) -> str | None:
    match = re.search(rf"(?:^|/){collection}/({NAME_PATTERN})$", url.strip())
    return match[1] if match else None


def _container_image(metadata: Mapping[str, str]) -> str | None:
    image = r"([\w][\w.:/@-]{0,511})"
    match = re.fullmatch(image, metadata.get("bootstrap-container-image", "").strip()) or re.search(
        rf"""(?:^[ \t-]{{0,16}}|[{{,] ?)["']?image["']?: {{0,8}}["']?{image}""",
        metadata.get("gce-container-declaration", ""),
        re.MULTILINE,
    )
    return match[1] if match else None
