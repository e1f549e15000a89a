"""The emulated world: projects, their VMs, and each thing that can happen to one.

Only the server's event loop touches this, so it needs no locks.
"""

import asyncio
import bisect
import dataclasses
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from ipaddress import IPv4Address
from typing import Any

from broker.emulator import errors
from broker.emulator.instance import (
    ENABLE_KEY,
    Attribute,
    Instance,
    check_attribute,
    new_id,
    project_number,
)
from broker.emulator.serial import SerialPort
from broker.emulator.settings import Settings
from broker.emulator.specs import Change, InstanceSpec

FIRST_ADDRESS = IPv4Address("10.128.0.2")


def listing_order(instance: Instance) -> tuple[str, str]:
    return instance.zone, instance.name


class Project:
    def __init__(self) -> None:
        self.metadata: dict[str, str] = {}
        self.zones: set[str] = set()
        # Kept sorted, so that a page of a listing costs only its own length.
        self.ordered: list[Instance] = []
        # By zone and name, and by zone and id: no name is a number.
        self.index: dict[tuple[str, str], Instance] = {}
        self.addresses_used = 0
        # Those made through the Compute API, by zone and name.
        self.disks: dict[tuple[str | None, str], dict[str, Any]] = {}

    def add(self, instance: Instance) -> None:
        bisect.insort(self.ordered, instance, key=listing_order)
        self.index[instance.zone, instance.name] = self.index[instance.zone, instance.id] = instance
        self.zones.add(instance.zone)

    def remove(self, instance: Instance) -> None:
        position = bisect.bisect_left(self.ordered, listing_order(instance), key=listing_order)
        del self.ordered[position]
        del self.index[instance.zone, instance.name], self.index[instance.zone, instance.id]

    def next_address(self) -> str:
        self.addresses_used += 1
        return str(FIRST_ADDRESS + self.addresses_used - 1)


class Cloud:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.projects: defaultdict[str, Project] = defaultdict(Project)

    def configure(self, changes: dict[str, Any]) -> None:
        before = self.settings
        self.settings = Settings(**before.model_dump() | changes)
        if self.settings.unset_effective_metadata != before.unset_effective_metadata:
            for instance in self.instances():
                instance.touch()
        if self.settings.script_bytes != before.script_bytes:
            for instance in self.instances():
                instance.rendered.clear()

    def instances(self, project: str | None = None) -> Iterator[Instance]:
        for name in [project] if project else self.projects:
            yield from self.projects[name].ordered

    def find(self, project: str, zone: str, name_or_id: str) -> Instance | None:
        return self.projects[project].index.get((zone, name_or_id))

    def get(self, project: str, zone: str, name_or_id: str) -> Instance:
        if instance := self.find(project, zone, name_or_id):
            return instance
        raise errors.not_found(f"projects/{project}/zones/{zone}/instances/{name_or_id}")

    def create(self, specs: list[InstanceSpec]) -> list[Instance]:
        """Create all of them or none."""
        claimed = set()
        for spec in specs:
            for name in filter(None, (spec.name, spec.instance_id)):
                path = f"projects/{spec.project}/zones/{spec.zone}/instances/{name}"
                if path in claimed or self.find(spec.project, spec.zone, name):
                    raise errors.already_exists(path)
                claimed.add(path)
            for attributes in (spec.attributes, *spec.scheduled.values()):
                for path, value in attributes.items():
                    check_attribute(path, value.encode())
        return [self._create(spec) for spec in specs]

    def _create(self, spec: InstanceSpec) -> Instance:
        project = self.projects[spec.project]
        created_at = time.time() - spec.age_seconds
        booting = spec.status in ("PENDING", "PROVISIONING", "STAGING")
        instance = Instance(
            project=spec.project,
            zone=spec.zone,
            name=spec.name,
            id=spec.instance_id or new_id(),
            status="PENDING" if booting else "RUNNING",
            labels=spec.labels,
            metadata=_implied_metadata(spec) | spec.metadata,
            project_metadata=project.metadata,
            service_account=None,
            hostname=spec.hostname,
            disks=spec.disks,
            internal_ip=project.next_address(),
            created_at=created_at,
            started_at=None if booting else created_at,
        )
        if spec.external_ip:
            instance.echoed["networkInterfaces"] = [
                {"accessConfigs": [{"natIP": spec.external_ip}]}
            ]
        instance.set_status(spec.status)
        instance.set_service_account(spec.service_account)
        project.add(instance)
        self._publish_all(instance, spec.attributes)
        for delay, attributes in spec.scheduled.items():
            asyncio.get_running_loop().call_later(delay, self._publish_all, instance, attributes)
        return instance

    def change(self, instance: Instance, change: Change) -> None:
        if change.name not in (None, instance.name):
            self._rename(instance, change.name)
        if change.status:
            self.set_status(instance, change.status)
        if change.labels is not None:
            instance.labels = change.labels
        if change.metadata is not None:
            instance.metadata = change.metadata
        if "service_account" in change.model_fields_set:
            instance.set_service_account(change.service_account)
        instance.touch()

    def _rename(self, instance: Instance, name: str) -> None:
        if other := self.find(instance.project, instance.zone, name):
            raise errors.already_exists(other.path)
        project = self.projects[instance.project]
        project.remove(instance)
        instance.disks = tuple(
            disk.model_copy(update={"name": instance.disk_name(disk)}) for disk in instance.disks
        )
        instance.name = name
        project.add(instance)

    def set_status(self, instance: Instance, status: str) -> None:
        instance.set_status(status)
        if status in ("STOPPED", "TERMINATED") and self.settings.serial_after_stop == "cleared":
            instance.serial_ports.clear()

    def reboot(self, instance: Instance) -> None:
        if self.settings.serial_after_reboot == "cleared":
            instance.serial_ports.clear()
        if self.settings.start_time_on_reboot == "new":
            instance.started_at = time.time()
            instance.touch()

    def delete(self, instance: Instance) -> None:
        project = self.projects[instance.project]
        project.remove(instance)
        for disk in instance.disks:
            if disk.auto_delete:
                project.disks.pop((instance.zone, instance.disk_name(disk)), None)

    def recreate(self, old: Instance, keep_id: bool) -> Instance:
        """Replace a VM under its name in one step. For a group's member, that is a repair."""
        settings, now = self.settings, time.time()
        repair = "created-by" in old.metadata
        keep_id = keep_id or (repair and settings.repaired_id == "kept")
        keep_time = repair and settings.repaired_creation_time == "kept"
        new = dataclasses.replace(
            old,
            id=old.id if keep_id else new_id(),
            status="RUNNING",
            created_at=old.created_at if keep_time else now,
            started_at=now,
            stopped_at=None,
            suspended_at=None,
            version=old.version + 1,
            namespaces=old.namespaces if settings.recreated_attributes == "inherited" else {},
            rendered={},
            recent_queries=(),
            serial_ports={},
        )
        old.namespaces = {}  # what the old guest had scheduled must not reach its successor
        self.projects[old.project].remove(old)
        self.projects[new.project].add(new)
        return new

    def set_project_metadata(self, name: str, metadata: dict[str, str]) -> None:
        project = self.projects[name]
        project.metadata.clear()
        project.metadata.update(metadata)
        for instance in project.ordered:
            instance.rendered.clear()
            if self.settings.fingerprint_on_project_metadata == "new":
                instance.touch()

    def publish(self, instance: Instance, path: str, value: bytes) -> None:
        check_attribute(path, value)
        namespace, _, key = path.partition("/")
        instance.namespaces.setdefault(namespace, {})[key] = Attribute(value, time.time())
        self._attributes_changed(instance)

    def unpublish(self, instance: Instance, path: str) -> None:
        if instance.attribute(path) is None:
            raise errors.attribute_not_found(path)
        namespace, _, key = path.partition("/")
        del instance.namespaces[namespace][key]
        self._attributes_changed(instance)

    def write_serial(self, instance: Instance, port: int, data: bytes) -> None:
        line_end = b"\r\n" if self.settings.serial_line_ends == "crlf" else b"\n"
        written = re.sub(rb"\r?\n", line_end, data)
        instance.serial_ports.setdefault(port, SerialPort()).write(
            written, self.settings.serial_delay
        )

    def _publish_all(self, instance: Instance, attributes: dict[str, str]) -> None:
        for path, value in attributes.items():
            self.publish(instance, path, value.encode())

    def _attributes_changed(self, instance: Instance) -> None:
        if self.settings.fingerprint_on_publish == "new":
            instance.touch()


def _implied_metadata(spec: InstanceSpec) -> dict[str, str]:
    project = f"projects/{project_number(spec.project)}"
    metadata = {}
    if spec.guest_attributes is not None:
        metadata[ENABLE_KEY] = str(spec.guest_attributes).upper()
    if spec.group:
        metadata["created-by"] = f"{project}/zones/{spec.zone}/instanceGroupManagers/{spec.group}"
    if spec.template:
        metadata["instance-template"] = f"{project}/global/instanceTemplates/{spec.template}"
    return metadata
