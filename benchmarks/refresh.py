"""How soon a published key is approved when its VM is refreshed."""

import statistics
import time
from collections.abc import Iterator

import httpx

from benchmarks.approval import FLEET, Approvals, boot, delays_to_approval
from benchmarks.harness import Row, emulated_cloud, median_seconds, percentile, running_broker
from benchmarks.seeding import ZONES, rsa_like_key, settled
from tests.support.broker import KEY, PROJECT, STATUS


def on_refresh(cloud, broker, approvals: Approvals, prefix: str) -> list[float]:
    vms = boot(cloud, prefix, [None] * 50)
    time.sleep(20)
    for vm in vms:
        cloud.publish(vm, KEY, rsa_like_key())
        broker.http.post("/v1/refresh", json={"project": PROJECT, "zone": vm.zone, "name": vm.name})
        time.sleep(0.5)
        cloud.publish(vm, STATUS, "ready")
    return delays_to_approval(cloud, approvals, vms)


def two_calls(cloud) -> float:
    url = f"{cloud.url}/compute/v1/projects/{PROJECT}/zones/{ZONES[0]}/instances/vm-0"
    with httpx.Client(trust_env=False) as http:
        return median_seconds(lambda: (http.get(f"{url}/getGuestAttributes"), http.get(url)), 5)


def run() -> Iterator[Row]:
    with emulated_cloud() as cloud, running_broker(cloud, settled(FLEET)) as broker:
        approvals = Approvals(broker)
        delays = [d for part in "ab" for d in on_refresh(cloud, broker, approvals, f"asked-{part}")]
        p99, floor = percentile(delays, 99), two_calls(cloud)
        yield Row(
            "The same on `refresh`; 100 VMs",
            f"median {statistics.median(delays):.3f} s, p99 {p99:.3f} s ({p99 / floor:.1f}x)",
            f"two API calls: {floor:.3f} s",
            "p99 within 3x",
            p99 <= 3 * floor,
        )
