"""One emulated VM, and what its guest has published."""

import random
import time
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from broker.emulator.errors import Refusal
from broker.emulator.serial import SerialPort
from broker.emulator.specs import Disk

ENABLE_KEY = "enable-guest-attributes"
MAX_KEY_BYTES = 128
MAX_VALUE_BYTES = 256 * 1024


def project_number(project: str) -> int:
    return 100_000_000_000 + zlib.crc32(project.encode())


def region_of(zone: str) -> str:
    return zone.rpartition("-")[0]


def new_id() -> str:
    # Most of these don't fit a signed 64-bit integer or a float, which finds careless clients.
    return str(random.randrange(10**18, 2**64))


def check_attribute(path: str, value: bytes) -> None:
    namespace, _, key = path.partition("/")
    if not namespace or not key or "/" in key:
        raise Refusal(400, "invalid", f"An attribute is named NAMESPACE/KEY, not '{path}'.")
    if len(key.encode()) > MAX_KEY_BYTES:
        raise Refusal(400, "invalid", f"Maximum key of {MAX_KEY_BYTES} bytes allowed")
    if len(value) > MAX_VALUE_BYTES:
        message = f"Maximum value of {MAX_VALUE_BYTES} bytes allowed ({len(value)}found )"
        raise Refusal(400, "invalid", message)


class Attribute(NamedTuple):
    value: bytes
    published_at: float

    @property
    def text(self) -> str:
        return self.value.decode(errors="replace")


@dataclass(slots=True, eq=False)
class Instance:
    project: str
    zone: str
    name: str
    id: str
    status: str
    labels: dict[str, str]
    metadata: dict[str, str]
    project_metadata: dict[str, str]
    service_account: str | None
    hostname: str | None
    disks: tuple[Disk, ...]
    internal_ip: str
    created_at: float
    started_at: float | None = None
    stopped_at: float | None = None
    suspended_at: float | None = None
    version: int = 0
    # A namespace stays, empty, when its last key is deleted.
    namespaces: dict[str, dict[str, Attribute]] = field(default_factory=dict)
    # Fields that a client of the Compute API set and that are only echoed, such as `tags`.
    echoed: dict[str, Any] = field(default_factory=dict)
    # The JSON of this version under each recent field mask.
    rendered: dict[str, bytes] = field(default_factory=dict)
    recent_queries: tuple[float, ...] = ()
    # By number. A port is here once it has been written to.
    serial_ports: dict[int, SerialPort] = field(default_factory=dict)

    @property
    def path(self) -> str:
        return f"projects/{self.project}/zones/{self.zone}/instances/{self.name}"

    @property
    def attributes_enabled(self) -> bool | None:
        """None when neither the VM nor its project says."""
        value = self.metadata.get(ENABLE_KEY, self.project_metadata.get(ENABLE_KEY))
        return None if value is None else value.lower() in ("true", "y", "yes", "1")

    def touch(self) -> None:
        self.version += 1
        self.rendered.clear()

    def set_status(self, status: str) -> None:
        if status == self.status:
            return
        self.status = status
        if status == "RUNNING":
            self.started_at = time.time()
        elif status in ("STOPPED", "TERMINATED"):
            self.stopped_at = time.time()
        elif status == "SUSPENDED":
            self.suspended_at = time.time()
        self.touch()

    def set_service_account(self, email: str | None) -> None:
        default = f"{project_number(self.project)}-compute@developer.gserviceaccount.com"
        self.service_account = default if email == "default" else email
        self.touch()

    def attach(self, disk: Disk) -> None:
        if any(each.device_name == disk.device_name for each in self.disks):
            message = f"'{self.name}' already has a disk with device name '{disk.device_name}'."
            raise Refusal(400, "invalid", message)
        self.disks += (disk,)
        self.touch()

    def detach(self, device_name: str) -> None:
        kept = tuple(disk for disk in self.disks if disk.device_name != device_name)
        if kept == self.disks:
            raise Refusal(
                400, "invalid", f"No attached disk found with device name '{device_name}'"
            )
        self.disks = kept
        self.touch()

    def disk_name(self, disk: Disk) -> str:
        return disk.name or (self.name if disk.boot else disk.device_name)

    def attribute(self, path: str) -> Attribute | None:
        namespace, _, key = path.partition("/")
        return self.namespaces.get(namespace, {}).get(key)

    def attributes(self) -> dict[str, Attribute]:
        return {
            f"{namespace}/{key}": attribute
            for namespace, keys in self.namespaces.items()
            for key, attribute in keys.items()
        }

    def serial_output(self, port: int, start: int = 0) -> tuple[str, int, int]:
        data, start, end = self.serial_ports.get(port, SerialPort()).read(start)
        return data.decode(errors="replace"), start, end

    def require_attributes_enabled(self) -> None:
        if not self.attributes_enabled:
            raise Refusal(403, "forbidden", "Guest attributes endpoint access is disabled.")

    def count_query(self) -> bool:
        """Count one query against the VM's limit, unless it is past it."""
        now = time.monotonic()
        recent = tuple(at for at in self.recent_queries if now - at < 60)
        allowed = len(recent) < 10 and sum(now - at < 1 for at in recent) < 3
        self.recent_queries = (*recent, now) if allowed else recent
        return allowed
