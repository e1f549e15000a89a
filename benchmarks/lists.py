"""Whole lists: the time for ten times the VMs, and the memory that the broker needs for them.

Each list is fetched three times by curl from a broker that has just started and listed its fleet.
The time is the median. The memory is the most that was resident meanwhile, less that before.
"""

import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import Row, emulated_cloud, resident_megabytes, running_broker, seconds
from benchmarks.seeding import settled
from tests.support.broker import SOURCE, BrokerProcess

LISTS = ("/v1/instances", "/v1/keys")
TARGET = "11x; 50 MB more"


def measure(broker: BrokerProcess, path: str) -> tuple[float, float]:
    command = ["curl", "-fsSo", "/dev/null", "--oauth2-bearer", broker.token, broker.url + path]
    most = before = resident_megabytes(broker.process.pid)
    with ThreadPoolExecutor(1) as thread:
        runs = [thread.submit(seconds, lambda: subprocess.check_call(command)) for _ in range(3)]
        while not runs[-1].done():
            most = max(most, resident_megabytes(broker.process.pid))
            time.sleep(0.005)
    return statistics.median(run.result() for run in runs), most - before


def measure_fleet(projects: int, each: int, **attributes: str) -> dict[str, tuple[float, float]]:
    sources = [{**SOURCE, "project": f"p-{number}"} for number in range(projects)]
    fleet = [vm for source in sources for vm in settled(each, source["project"], **attributes)]
    with emulated_cloud() as cloud, running_broker(cloud, fleet, sources=sources) as broker:
        return {path: measure(broker, path) for path in LISTS}


def run() -> Iterator[Row]:
    values = {f"bulk/{number}": "x" * 255_000 for number in range(16)}
    took, megabytes = measure_fleet(1, 40, **values)["/v1/instances"]
    work = "`/v1/instances`, whole, for 40 VMs with 3.9 MiB each"
    yield Row(work, f"{took:.2f} s; {megabytes:.0f} MB more", "", "50 MB more", megabytes <= 50)

    small, large = measure_fleet(1, 10_000), measure_fleet(10, 10_000)
    for path, (took, megabytes) in large.items():
        ratio = took / small[path][0]
        yield Row(
            f"`{path}`, whole, for 100,000 VMs",
            f"{took:.2f} s ({ratio:.1f}x); {megabytes:.0f} MB more",
            f"10,000 VMs: {small[path][0]:.2f} s",
            TARGET,
            ratio <= 11 and megabytes <= 50,
        )
