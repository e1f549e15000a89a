"""The fleet of `broker demo`: some 30 VMs that boot, fail and churn, as real ones do.

Each VM's life is a generator that yields the seconds until its next step; one thread runs all.
"""

import base64
import hashlib
import heapq
import itertools
import random
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from cryptography.hazmat.primitives.asymmetric import ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from broker.emulator.control import VM, Control, ControlError
from broker.emulator.specs import BOOT_DISK

PROD, STAGING = "acme-prod", "acme-staging"
ZONES = ("europe-west1-b", "europe-west1-c", "europe-west1-d")


def _minion_account(project: str) -> str:
    return f"minion@{project}.iam.gserviceaccount.com"


# The broker's settings for this fleet. Short intervals let a visitor see things happen.
SOURCES: list[dict[str, Any]] = [
    {
        "project": project,
        "labels": {"salt": "minion"},
        "service_accounts": [_minion_account(project)],
    }
    for project in (PROD, STAGING)
]
COMPUTE: dict[str, Any] = {"list_seconds": 2, "settled_seconds": 15}


class Place(NamedTuple):
    project: str
    zone: str
    name: str

    def __str__(self) -> str:
        return "/".join(self)


# These keep their names for as long as the demo runs, so its printed commands can use them.
HEALTHY = Place(PROD, ZONES[1], "web-1")  # approved and ready; publishes GREETING
MANY_DISKS = Place(PROD, ZONES[0], "db-1")
CONTAINER = Place(PROD, ZONES[1], "api-1")
FAILED = Place(PROD, ZONES[2], "search-1")
HIGHSTATE_FAILS = Place(PROD, ZONES[1], "reports-1")
ATTRIBUTES_OFF = Place(PROD, ZONES[0], "cache-1")
WRONG_ACCOUNT = Place(PROD, ZONES[2], "scratchpad")
KEY_SWAPPED = Place(PROD, ZONES[0], "bastion")
KEY_FORGED = Place(PROD, ZONES[2], "sandbox")  # root has vouched for nothing
TOO_LATE = Place(PROD, ZONES[1], "billing-legacy")
HOST_KEY_SWAPPED = Place(PROD, ZONES[2], "sftp")  # runs no Salt
NOT_SELECTED = Place(PROD, ZONES[0], "vpn-gateway")
SHARED_KEY = (Place(STAGING, ZONES[0], "runner-1"), Place(STAGING, ZONES[0], "runner-2"))
RECREATED = Place(STAGING, ZONES[1], "preview")  # boots anew each minute: something to wait for
STEADY_GROUP = "frontend"  # in PROD, with STEADY_SIZE members
CHURNING_GROUP = "workers"  # in STAGING, with CHURNING_SIZE members
GREETING = "my-namespace/my-key"

STEADY_SIZE = 9
CHURNING_SIZE = 8
CHURN_SECONDS = 15.0
RECREATE_SECONDS = 45.0
SWAP_SECONDS = 12.0

_GUEST_METADATA = {
    "bootstrap-salt-master": "salt.internal",
    "bootstrap-script": "true",
    "bootstrap-proof": "serial",
}

Story = Iterator[float]


class DemoFleet:
    """`with DemoFleet(Control(url)):` creates the VMs, and keeps them busy until the block ends."""

    def __init__(self, cloud: Control) -> None:
        self._cloud = cloud
        self._due: list[tuple[float, int, Story]] = []
        self._order = itertools.count()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._play, name="demo fleet", daemon=True)

    def __enter__(self) -> Self:
        self._populate()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()

    def _begin(self, story: Story, delay: float = 0) -> None:
        heapq.heappush(self._due, (time.monotonic() + delay, next(self._order), story))

    def _play(self) -> None:
        while self._due and not self._stopping.wait(self._due[0][0] - time.monotonic()):
            story = heapq.heappop(self._due)[2]
            try:
                self._begin(story, next(story))
            except StopIteration, ControlError:  # a visitor may delete a VM between its steps
                continue

    def _populate(self) -> None:
        greeting = {GREETING: "Hello world"}
        self._begin(self._boot(self._create(HEALTHY, "web", attributes=greeting), pause=0))
        self._begin(self._boot(self._create(HEALTHY._replace(name="web-2"), "web"), pause=0))

        disks = [
            BOOT_DISK.model_dump(),
            {"device_name": "data", "name": "db-1-data", "size_gb": 500},
            *(
                {"device_name": f"local-ssd-{n}", "type": "SCRATCH", "size_gb": 375}
                for n in range(4)
            ),
        ]
        self._begin(self._boot(self._create(MANY_DISKS, "db", disks=disks), pause=0))
        image = _GUEST_METADATA | {
            "bootstrap-container-image": "registry.example.com/acme/api:4.2.0"
        }
        self._begin(self._boot(self._create(CONTAINER, "api", metadata=image), pause=0))
        failure = "failed: the start-up script exited with 100: no space left on device"
        self._begin(self._boot(self._create(FAILED, "search"), pause=0, status=failure))

        self._begin(self._boot(self._create(HIGHSTATE_FAILS, "reports"), pause=0))

        self._begin(self._await_fix(self._create(ATTRIBUTES_OFF, "cache", guest_attributes=False)))
        self._create(NOT_SELECTED, "vpn", labels={"role": "vpn"})
        self._begin(self._boot(self._create(WRONG_ACCOUNT, "dev", service_account="default")))
        self._begin(self._boot(self._create(TOO_LATE, "billing", age_seconds=400 * 86400)))
        self._create(KEY_FORGED, "dev", attributes={"salt/minion-pub": _minion_key()})
        self._begin(self._swap_key(self._create(KEY_SWAPPED, "bastion")))
        self._begin(self._swap_host_key(self._create(HOST_KEY_SWAPPED, "sftp", metadata={})))
        self._begin(self._share_key([self._create(place, "ci") for place in SHARED_KEY]))
        self._begin(self._recreate(self._create(RECREATED, "web", status="PROVISIONING")))

        for number in range(STEADY_SIZE):
            self._add_member(PROD, STEADY_GROUP, ZONES[number % len(ZONES)])
        self._begin(self._churn(deque(self._add_worker() for _ in range(CHURNING_SIZE))))

    def _create(self, place: Place, role: str, **spec: Any) -> VM:
        return self._cloud.create(*place, **_minion(place.project, role) | spec)

    def _add_member(self, project: str, group: str, zone: str) -> VM:
        spec = _minion(project, group) | {"status": "PROVISIONING"}
        [vm] = self._cloud.create_members(project, zone, group, f"{group}-v7", 1, **spec)
        self._begin(self._boot(vm), random.uniform(1, 6))
        return vm

    def _add_worker(self) -> VM:
        return self._add_member(STAGING, CHURNING_GROUP, random.choice(ZONES))

    def _boot(self, vm: VM, pause: float = 2, key: str = "", status: str = "ready") -> Story:
        self._cloud.start(vm)
        yield pause * random.uniform(0.5, 1.5)
        host_key, key = _host_key(), key or _minion_key()
        self._vouch(vm, "host-keys", f"ssh-ed25519:{host_key}")
        self._vouch(vm, "minion-key", base64.b64encode(key.encode()).decode())
        self._cloud.publish(vm, "hostkeys/ssh-ed25519", host_key)
        self._cloud.publish(vm, "salt/minion-id", f"{vm.name}.{vm.zone}.c.{vm.project}.internal")
        self._cloud.publish(vm, "salt/minion-pub", key)
        yield pause * random.uniform(0.5, 1.5)
        self._cloud.publish(vm, "bootstrap/status", status)

    def _vouch(self, vm: VM, kind: str, value: str) -> None:
        line = f"bootstrap-proof:1 {kind} {vm.instance_id} {value}"
        check = hashlib.sha256(line.encode()).hexdigest()[:8]
        self._cloud.write_serial(vm, f"\n{line} {check}\n")

    def _await_fix(self, vm: VM) -> Story:
        """There is no VM to run the script again on, so this acts as if somebody had."""
        enabled = {"key": "enable-guest-attributes", "value": "TRUE"}
        while enabled not in self._cloud.describe(vm)["metadata"]["items"]:
            yield 2
        yield from self._boot(vm)

    def _until_read(self, vm: VM) -> Story:
        """Lets the broker see what the VM says now, however long it takes to start."""
        query = {"project": vm.project, "name": vm.name, "since": time.time()}
        while not self._cloud.calls(method="getGuestAttributes", **query):
            yield 1

    def _swap_key(self, vm: VM) -> Story:
        """A process that isn't root publishes its own key, and can't vouch for it."""
        yield from self._boot(vm, pause=0)
        yield from self._until_read(vm)
        yield SWAP_SECONDS
        self._cloud.publish(vm, "salt/minion-pub", _minion_key())

    def _swap_host_key(self, vm: VM) -> Story:
        self._cloud.publish(vm, "hostkeys/ssh-ed25519", _host_key())
        self._cloud.publish(vm, "bootstrap/status", "ready")
        yield from self._until_read(vm)
        yield SWAP_SECONDS
        self._cloud.publish(vm, "hostkeys/ssh-ed25519", _host_key())

    def _share_key(self, clones: list[VM]) -> Story:
        """Both boot from an image with a key baked in. The first to be read keeps it."""
        key = _minion_key()
        for vm in clones:
            yield from self._boot(vm, pause=0, key=key)
            yield from self._until_read(vm)

    def _recreate(self, vm: VM) -> Story:
        while True:
            yield from self._boot(vm, pause=8)
            yield RECREATE_SECONDS
            vm = self._cloud.recreate(vm)

    def _churn(self, workers: deque[VM]) -> Story:
        while True:
            yield CHURN_SECONDS
            self._begin(self._retire(workers.popleft()))
            workers.append(self._add_worker())

    def _retire(self, vm: VM) -> Story:
        self._cloud.set_status(vm, "STOPPING")
        yield CHURN_SECONDS / 5
        self._cloud.delete(vm)


def _minion(project: str, role: str) -> dict[str, Any]:
    labels = {"salt": "minion", "role": role, "env": project.removeprefix("acme-")}
    return {
        "labels": labels,
        "service_account": _minion_account(project),
        "metadata": _GUEST_METADATA,
    }


def _minion_key() -> str:
    key = rsa.generate_private_key(65537, 2048).public_key()
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode().strip()


def _host_key() -> str:
    key = ed25519.Ed25519PrivateKey.generate().public_key()
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode().split()[1]
