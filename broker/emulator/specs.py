"""The control API's request and response models, shared by its routes and its client."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

ZONE_PATTERN = r"^[a-z]+-[a-z]+[0-9]+-[a-z]$"

ProjectId = Annotated[str, StringConstraints(pattern=r"^[a-z0-9][-a-z0-9.:]*$", max_length=128)]
Zone = Annotated[str, StringConstraints(pattern=ZONE_PATTERN)]
Name = Annotated[str, StringConstraints(pattern=r"^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$")]
InstanceId = Annotated[str, StringConstraints(pattern=r"^[1-9][0-9]{0,19}$")]
# Any constraint also makes pydantic refuse half of a surrogate pair, which UTF-8 can't carry.
Text = Annotated[str, StringConstraints(max_length=256 * 1024)]
Seconds = Annotated[float, Field(ge=0, le=1e9)]
PortNumber = Annotated[int, Field(ge=1, le=4)]
Status = Literal[
    "PENDING",
    "PROVISIONING",
    "STAGING",
    "RUNNING",
    "PENDING_STOP",
    "STOPPING",
    "STOPPED",
    "SUSPENDING",
    "SUSPENDED",
    "REPAIRING",
    "DEPROVISIONING",
    "TERMINATED",
]
Method = Literal[
    "aggregatedList",
    "list",
    "get",
    "getGuestAttributes",
    "getSerialPortOutput",
    "insert",
    "delete",
    "update",
    "other",
    "guest",
    "guest.get",
    "guest.put",
    "guest.delete",
    "guest.metadata",
]
FaultKind = Literal[
    "error",
    "quota",
    "no_permission",
    "org_policy",
    "hang",
    "late_answer",
    "drop",
    "unreachable",
    "empty_listing",
]


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Disk(Spec):
    device_name: str = Field(min_length=1)
    type: Literal["PERSISTENT", "SCRATCH"] = "PERSISTENT"
    boot: bool = False
    name: Name | None = Field(None, description="Default: the VM's if it boots, else the device's")
    size_gb: int = Field(10, gt=0)
    interface: Literal["SCSI", "NVME"] = "SCSI"
    mode: Literal["READ_WRITE", "READ_ONLY"] = "READ_WRITE"
    auto_delete: bool = True


BOOT_DISK = Disk(device_name="persistent-disk-0", boot=True)


class InstanceSpec(Spec):
    project: ProjectId
    zone: Zone
    name: Name
    instance_id: InstanceId | None = None
    status: Status = "RUNNING"
    age_seconds: Seconds = 0
    labels: dict[Text, Text] = Field(default_factory=dict)
    metadata: dict[Text, Text] = Field(default_factory=dict)
    guest_attributes: bool | None = Field(
        True, description="Sets enable-guest-attributes, unless metadata does; null leaves it unset"
    )
    service_account: Text | None = "default"
    hostname: Text | None = None
    external_ip: Text | None = None
    group: Name | None = None
    template: Name | None = None
    disks: tuple[Disk, ...] = (BOOT_DISK,)
    attributes: dict[Text, Text] = Field(default_factory=dict)
    scheduled: dict[Seconds, dict[Text, Text]] = Field(
        default_factory=dict, description="Attributes to publish so many seconds from now"
    )


class Change(Spec):
    """Only the fields that are given change. Labels and metadata are replaced whole."""

    name: Name | None = None
    status: Status | None = None
    labels: dict[Text, Text] | None = None
    metadata: dict[Text, Text] | None = None
    service_account: Text | None = None


class CallFilter(Spec):
    project: str | None = None
    zone: str | None = None
    name: str | None = Field(None, description="A VM's name, whether it is called by name or id")
    method: Method | None = Field(
        None, description="Default: the Compute API. 'guest' is the whole metadata server"
    )

    def covers_method(self, method: str) -> bool:
        if self.method in (None, "guest"):
            return method.startswith("guest.") == (self.method == "guest")
        return method == self.method

    def covers(self, project: str, zone: str | None, name: str | None) -> bool:
        return (
            self.project in (None, project)
            and self.zone in (None, zone)
            and self.name in (None, name)
        )


class CallQuery(CallFilter):
    since: float = Field(0, description="Unix time")


class Fault(CallFilter):
    kind: FaultKind = "error"
    status: int = Field(503, ge=400, le=599)
    reason: Text = "backendError"
    message: Text = "The emulator was told to fail this call."
    seconds: Seconds | None = Field(None, description="Of a hang; default: until it is cleared")
    times: int | None = Field(None, gt=0, description="Calls to affect; default: until cleared")

    @model_validator(mode="after")
    def _unreachable_names_a_zone(self) -> Self:
        if self.kind == "unreachable" and self.zone is None:
            raise ValueError("an 'unreachable' fault needs a zone")
        return self


class TokenSpec(Spec):
    kind: Literal["id", "iap"]
    claims: dict[str, Any]


@dataclass(slots=True)
class Call:
    """One request. `status` is None while it is open, and 0 if the connection was dropped."""

    time: float
    method: str
    project: str
    zone: str | None
    name: str | None
    query: str
    status: int | None = None
    size: int = 0  # the reply's bytes, before compression


@dataclass(frozen=True, slots=True)
class Publication:
    """When an attribute got its present value."""

    time: float
    project: str
    zone: str
    name: str
    instance_id: str
    path: str


@dataclass(frozen=True, slots=True)
class InstanceRef:
    project: str
    zone: str
    name: str
    instance_id: str
