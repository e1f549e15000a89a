"""A VM as users see it, in answers and in events alike."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any, TypedDict, cast

from pydantic import Field

from broker.instances import staleness
from broker.model import Flag, Stage
from broker.runtime.queries import Time
from broker.store import tables
from broker.store.transaction import iso

GuestAttributes = Annotated[
    dict[str, dict[str, str]], Field(examples=[{"my-namespace": {"my-key": "Hello world"}}])
]


class Identity(TypedDict):
    project: Annotated[str, Field(examples=["acme-prod"])]
    zone: Annotated[str, Field(examples=["europe-west1-c"])]
    name: Annotated[str, Field(examples=["web-1"])]
    instance_id: Annotated[str, Field(examples=["8123456789012345678"])]
    minion_id: Annotated[str, Field(examples=["web-1.europe-west1-c.c.acme-prod.internal"])]


class Description(Identity):
    source: Annotated[str, Field(examples=["acme-prod"])]
    status: Annotated[str, Field(examples=["RUNNING"])]
    labels: Annotated[dict[str, str], Field(examples=[{"salt": "minion"}])]
    group: str | None
    template: str | None
    container_image: str | None
    internal_ip: str | None
    external_ip: str | None
    hostname: Annotated[str | None, Field(description="Null unless it has a custom one.")]
    service_account: str | None
    attributes_enabled: Annotated[bool | None, Field(description="Null if Compute doesn't say.")]
    disks: Annotated[
        list[dict[str, str | bool]],
        Field(examples=[[{"device_name": "os", "type": "PERSISTENT", "boot": True}]]),
    ]
    created_at: Time
    flags: list[Flag]


class Highstate(TypedDict):
    jid: str
    at: Time
    master: str
    ok: bool
    succeeded: int
    changed: int
    failed: int
    failed_states: Annotated[list[str], Field(description="The ids of the first 50.")]
    error: Annotated[str | None, Field(description="`not_rendered` or `no_states`, if none ran.")]


class Instance(Description):
    stage: Stage
    joined_at: Annotated[Time | None, Field(description="When its minion first joined a master.")]
    highstate: Annotated[Highstate | None, Field(description="The last that a master reported.")]
    read_at: Annotated[Time | None, Field(description="The last good read.")]
    read_fault: Annotated[str | None, Field(description="Why the last read failed, if it did.")]
    stale: Annotated[str | None, Field(description="Why its attributes may be out of date.")]
    guest_attributes: GuestAttributes


def identity(vm: Any) -> Identity:
    """Takes any row that has these columns of `Instance`."""
    return {
        "project": vm.project,
        "zone": vm.zone,
        "name": vm.name,
        "instance_id": vm.instance_id,
        "minion_id": vm.minion_id,
    }


def description(vm: tables.Instance) -> Description:
    """A change to any of these fields is an `instance.updated` event."""
    return {
        **identity(vm),
        "source": vm.source,
        "status": vm.status,
        "labels": vm.labels,
        "group": vm.group,
        "template": vm.template,
        "container_image": vm.container_image,
        "internal_ip": vm.internal_ip,
        "external_ip": vm.external_ip,
        "hostname": vm.hostname,
        "service_account": vm.service_account,
        "attributes_enabled": vm.attributes_enabled,
        "disks": vm.disks,
        "created_at": iso(vm.created_at),
        "flags": flags(vm),
    }


def flags(vm: tables.Instance) -> list[Flag]:
    return [Flag(flag) for flag in (vm.source_flag, vm.key_flag, *vm.read_flags) if flag]


def instance(vm: tables.Instance, attributes: GuestAttributes, now: datetime) -> Instance:
    return {
        **description(vm),
        "stage": vm.stage,
        "joined_at": iso(vm.joined_at) if vm.joined_at else None,
        "highstate": cast(Highstate | None, vm.highstate),
        "read_at": iso(vm.read_at) if vm.read_at else None,
        "read_fault": vm.read_fault,
        "stale": staleness.cause(vm, now),
        "guest_attributes": attributes,
    }


def nest(attributes: Iterable[tuple[str, str]]) -> GuestAttributes:
    nested: GuestAttributes = {}
    for path, value in sorted(attributes):
        namespace, _, name = path.partition("/")
        nested.setdefault(namespace, {})[name] = value
    return nested
