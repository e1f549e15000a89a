"""Which fields the broker requests from Compute, and how a reply becomes plain values.

To store a new fact about VMs, add it to `Facts` and to the `Instance` table, fill it in `_facts`,
and name its field in `ALL_FIELDS`. Stored VMs then get it by themselves: see `_etag`.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import orjson
from google.cloud import compute_v1
from google.protobuf.json_format import ParseDict, ParseError

from broker.instances import outages
from broker.instances.facts import Facts
from broker.instances.tracking import Listed
from broker.model import NAME_PATTERN

BRIEF_FIELDS = "id,name,status,fingerprint"
ALL_FIELDS = (
    f"{BRIEF_FIELDS},labels,hostname,creationTimestamp,lastStartTimestamp,serviceAccounts/email,"
    "networkInterfaces(networkIP,accessConfigs/natIP),disks(deviceName,type,boot),metadata/items,"
    "resourceStatus/effectiveInstanceMetadata"
)
LISTING_FIELDS = "items/*/instances({}),items/*/warning/code,unreachables,nextPageToken"
_THIS_CODE = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]


class Page(NamedTuple):
    # Only a detailed listing has the facts.
    vms: dict[Listed, Facts | None]
    unreachable: set[str]
    next_token: str

    @property
    def facts(self) -> list[Facts]:
        return [facts for facts in self.vms.values() if facts]


def page(project: str, body: bytes, *, detailed: bool) -> Page:
    with _parsed(body) as listing:
        vms, unreachable = {}, set(map(_place, listing.get("unreachables", ())))
        for scope, found in listing.get("items", {}).items():
            zone = scope.removeprefix("zones/")
            if found.get("warning", {}).get("code") in ("UNREACHABLE", "PARTIAL_SUCCESS"):
                unreachable.add(_place(scope))
            for vm in found.get("instances", ()):
                listed = Listed(zone, vm["id"], vm["name"], vm.get("status", ""), _etag(vm))
                vms[listed] = _facts(project, zone, vm) if detailed else None
        return Page(vms, unreachable, listing.get("nextPageToken", ""))


def instance(project: str, zone: str, body: bytes) -> Facts:
    with _parsed(body) as vm:
        return _facts(project, zone, vm)


def attributes(body: bytes, path: str | None) -> dict[str, str]:
    with _parsed(body) as found:
        reply = ParseDict(found, compute_v1.GuestAttributes.pb()(), ignore_unknown_fields=True)
    if path and not reply.query_value.items:
        return {path: reply.variable_value}
    return {f"{item.namespace}/{item.key}": item.value for item in reply.query_value.items}


def serial_output(body: bytes) -> str:
    with _parsed(body) as output:
        return str(output.get("contents", ""))


@contextmanager
def _parsed(body: bytes) -> Iterator[Any]:
    """Raises ParseError if the body isn't JSON, or lacks what the block takes from it."""
    try:
        yield orjson.loads(body)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ParseError from error


def _etag(vm: Mapping[str, Any]) -> str:
    """Differs when the VM changes, and when this file does, so an upgrade fetches each VM anew."""
    return f"{vm.get('fingerprint', '')}/{_THIS_CODE}"


def _facts(project: str, zone: str, fields: dict[str, Any]) -> Facts:
    vm = ParseDict(fields, compute_v1.Instance.pb()(), ignore_unknown_fields=True)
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
        etag=_etag(fields),
        labels=dict(sorted(vm.labels.items())),
        created_at=created_at.astimezone(UTC),
        started_at=(datetime.fromisoformat(started) if started else created_at).astimezone(UTC),
        service_account=next((account.email.lower() for account in vm.service_accounts), None),
        attributes_enabled=_attributes_enabled(vm, metadata),
        group=_last_name(metadata.get("created-by", ""), "instanceGroupManagers"),
        template=_last_name(metadata.get("instance-template", ""), "instanceTemplates"),
        container_image=_container_image(metadata),
        internal_ip=next((nic.network_i_p for nic in vm.network_interfaces), None) or None,
        external_ip=next(
            (a.nat_i_p for nic in vm.network_interfaces for a in nic.access_configs if a.nat_i_p),
            None,
        ),
        # Any value counts, so that a misspelt one fails closed.
        metadata_demands_proof=bool(metadata.get("bootstrap-proof", "").strip()),
        hostname=vm.hostname or None,
        disks=[{"device_name": d.device_name, "type": d.type_, "boot": d.boot} for d in vm.disks],
        startup_script=_startup_script(metadata),
        salt_master=metadata.get("bootstrap-salt-master", "").strip()[:1000] or None,
    )


def _place(scope: str) -> str:
    """The zone or region that a scope names, however it is spelt."""
    name = scope.rpartition("/")[2]
    return name if re.fullmatch(r"[a-z]+-[a-z]+\d+(-[a-z0-9]+)?", name) else outages.ANYWHERE


def _attributes_enabled(vm: Any, metadata: Mapping[str, str]) -> bool | None:
    effective = vm.resource_status.effective_instance_metadata
    if effective.HasField("enable_guest_attributes_metadata_value"):
        return bool(effective.enable_guest_attributes_metadata_value)
    own = metadata.get("enable-guest-attributes")
    return None if own is None else own.strip().lower() in ("true", "y", "yes", "1")


def _startup_script(metadata: Mapping[str, str]) -> str | None:
    script = metadata.get("startup-script", "")
    if "# The bootstrap broker's guest script" in script[:200] or "bootstrap-script" in metadata:
        return "guest"
    return "other" if script.strip() else None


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
