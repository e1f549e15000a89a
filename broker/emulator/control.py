"""The control API's client. It speaks HTTP, so the emulator may run in another process."""

import random
import string
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import httpx

from broker.emulator.specs import Call, FaultKind, InstanceRef, Publication, Status

BATCH = 2000


class ControlError(Exception):
    """The emulator refused a request; the message says why."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


@dataclass(frozen=True, slots=True)
class VM(InstanceRef):
    """Refers to a VM by id, so it stays valid after a rename, but not after a re-creation."""

    metadata_host: str


class Control:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._host = self.url.partition("://")[2]
        # The emulator has no TLS, and loading the system's certificates is slow.
        self._http = httpx.Client(
            base_url=f"{self.url}/control", timeout=120, trust_env=False, verify=False
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def create(self, project: str, zone: str, name: str, **spec: Any) -> VM:
        """Takes the fields of `InstanceSpec`."""
        return self.create_many([{"project": project, "zone": zone, "name": name, **spec}])[0]

    def create_many(self, specs: Iterable[Mapping[str, Any]]) -> list[VM]:
        created: list[VM] = []
        remaining = iter(specs)
        while batch := list(islice(remaining, BATCH)):
            created += map(self._vm, self._send("POST", "/instances", json=batch))
        return created

    def create_members(
        self, project: str, zone: str, group: str, template: str, count: int, **spec: Any
    ) -> list[VM]:
        """Members of a managed instance group, named as Google names them."""
        shared = {"project": project, "zone": zone, "group": group, "template": template, **spec}
        taken = {vm.name for vm in self.instances(project)}
        names: set[str] = set()
        while len(names) < count:
            suffix = "".join(random.choices(string.ascii_lowercase + string.digits, k=4))
            names |= {f"{group}-{suffix}"} - taken
        return self.create_many({"name": name, **shared} for name in sorted(names))

    def instances(self, project: str | None = None) -> list[VM]:
        return [self._vm(ref) for ref in self._send("GET", "/instances", project=project)]

    def get(self, project: str, zone: str, name: str) -> VM:
        found = self._send("GET", f"/instances/{project}/{zone}/{name}")
        ref = {"project": project, "zone": zone, "name": found["name"], "instance_id": found["id"]}
        return self._vm(ref)

    def describe(self, vm: VM) -> dict[str, Any]:
        """The VM as `instances.get` shows it."""
        return dict(self._send("GET", _path(vm)))

    def metadata(self, vm: VM) -> dict[str, str]:
        items = self.describe(vm)["metadata"].get("items", [])
        return {item["key"]: item["value"] for item in items}

    def attributes(self, vm: VM) -> dict[str, str]:
        return dict(self._send("GET", f"{_path(vm)}/attributes"))

    def publish(self, vm: VM, path: str, value: str | bytes) -> None:
        self._send("PUT", f"{_path(vm)}/attributes", content=value, path=path)

    def unpublish(self, vm: VM, path: str) -> None:
        self._send("DELETE", f"{_path(vm)}/attributes", path=path)

    def serial_output(self, vm: VM, port: int = 4) -> str:
        return str(self._send("GET", f"{_path(vm)}/serial", port=port))

    def write_serial(self, vm: VM, data: str | bytes, port: int = 4) -> None:
        self._send("POST", f"{_path(vm)}/serial", content=data, port=port)

    def set_status(self, vm: VM, status: Status) -> None:
        self._change(vm, status=status)

    def stop(self, vm: VM) -> None:
        self.set_status(vm, "TERMINATED")

    def start(self, vm: VM) -> None:
        self.set_status(vm, "RUNNING")

    def reboot(self, vm: VM) -> None:
        self._send("POST", f"{_path(vm)}/reboot")

    def relabel(self, vm: VM, labels: Mapping[str, str]) -> None:
        """Replaces all of its labels."""
        self._change(vm, labels=labels)

    def rename(self, vm: VM, name: str) -> VM:
        return self._change(vm, name=name)

    def set_metadata(self, vm: VM, changes: Mapping[str, str | None]) -> None:
        """Sets these keys and keeps the rest. None removes a key."""
        merged = {**self.metadata(vm), **changes}
        self._change(vm, metadata=_given(merged))

    def set_service_account(self, vm: VM, email: str | None) -> None:
        self._change(vm, service_account=email)

    def set_project_metadata(self, project: str, metadata: Mapping[str, str]) -> None:
        self._send("PUT", f"/projects/{project}/metadata", json=metadata)

    def attach_disk(self, vm: VM, device_name: str, **disk: Any) -> None:
        """Takes the fields of `Disk`."""
        body = {"device_name": device_name, "auto_delete": False, **disk}
        self._send("POST", f"{_path(vm)}/disks", json=body)

    def detach_disk(self, vm: VM, device_name: str) -> None:
        self._send("DELETE", f"{_path(vm)}/disks", device_name=device_name)

    def delete(self, vm: VM) -> None:
        self._send("DELETE", _path(vm))

    def recreate(self, vm: VM, keep_id: bool = False) -> VM:
        """Replaces a VM that still exists with a blank one of the same name and settings."""
        return self._vm(self._send("POST", f"{_path(vm)}/recreate", keep_id=keep_id))

    def fault(self, kind: FaultKind = "error", **fault: Any) -> int:
        """Takes the fields of `Fault`, and gives an id for `clear_faults`."""
        return int(self._send("POST", "/faults", json={"kind": kind, **fault}))

    def clear_faults(self, only: int | None = None) -> None:
        self._send("DELETE", "/faults", only=only)

    def configure(self, **settings: Any) -> dict[str, Any]:
        """Takes the fields of `Settings`, switches included, and gives all that are in force."""
        return dict(self._send("PATCH", "/settings", json=settings))

    def calls(self, **query: Any) -> list[Call]:
        """Oldest first. Takes `project`, `zone`, `name`, `method` and `since`."""
        return [Call(**call) for call in self._send("GET", "/calls", **query)]

    def publications(self, project: str | None = None) -> list[Publication]:
        found = self._send("GET", "/publications", project=project)
        return [Publication(**each) for each in found]

    def id_token(self, **claims: Any) -> str:
        """`iss`, `iat` and `exp` have defaults. None leaves a claim out."""
        return str(self._send("POST", "/tokens", json={"kind": "id", "claims": claims}))

    def iap_assertion(self, **claims: Any) -> str:
        return str(self._send("POST", "/tokens", json={"kind": "iap", "claims": claims}))

    def _change(self, vm: VM, **change: Any) -> VM:
        return self._vm(self._send("PATCH", _path(vm), json=change))

    def _vm(self, ref: dict[str, str]) -> VM:
        prefix = "guest/{project}/{zone}/{instance_id}".format_map(ref)
        return VM(**ref, metadata_host=f"{self._host}/{prefix}")

    def _send(
        self, verb: str, url: str, /, json: Any = None, content: Any = None, **query: Any
    ) -> Any:
        response = self._http.request(verb, url, json=json, content=content, params=_given(query))
        if response.is_error:
            detail = response.json()["detail"] if response.is_client_error else response.text
            raise ControlError(response.status_code, detail)
        return response.json() if response.content else None


def _path(vm: VM) -> str:
    return f"/instances/{vm.project}/{vm.zone}/{vm.instance_id}"


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
