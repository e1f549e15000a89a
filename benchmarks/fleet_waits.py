"""What 500 different fleet waits cost the broker, and its other callers."""

import asyncio
import time
from collections.abc import Iterator
from itertools import cycle

import uvloop

from benchmarks.harness import Row, emulated_cloud, percentile, resident_megabytes, running_broker
from benchmarks.reading import path_of
from benchmarks.seeding import settled
from benchmarks.wire import Connection
from tests.support.broker import PROJECT

FLEET = 1000
WAITS = 500
SECONDS = 30


async def wait_for(broker, number: int) -> None:
    # Half need every member, and half would end with any one, so each change concerns them.
    query = f"for=app/never-{number}&project={PROJECT}&count={FLEET if number % 2 else 1}"
    async with Connection(broker.settings["port"], broker.token) as connection:
        await connection.get(f"/v1/wait?{query}&timeout=900")


async def keep_publishing(cloud) -> None:
    for vm in cycle(await asyncio.to_thread(cloud.instances)):
        await asyncio.to_thread(cloud.publish, vm, "app/time", str(time.time()))
        await asyncio.sleep(0.02)


async def measure(cloud, broker, fleet: list[dict]) -> tuple[float, float]:
    """From the moment that all the waits are sent at once, while the VMs keep changing."""
    before = most = resident_megabytes(broker.process.pid)
    tasks = [asyncio.create_task(wait_for(broker, number)) for number in range(WAITS)]
    tasks.append(asyncio.create_task(keep_publishing(cloud)))
    took, end, paths = [], time.monotonic() + SECONDS, cycle(map(path_of, fleet))
    async with Connection(broker.settings["port"], broker.token) as connection:
        while (began := time.monotonic()) < end:
            await connection.get(next(paths))
            took.append(time.monotonic() - began)
            most = max(most, resident_megabytes(broker.process.pid))
            await asyncio.sleep(0.02)
    assert not any(task.done() for task in tasks)
    return most - before, percentile(took, 99)


def run() -> Iterator[Row]:
    fleet = list(settled(FLEET))
    with emulated_cloud() as cloud, running_broker(cloud, fleet) as broker:
        megabytes, slowest = uvloop.run(measure(cloud, broker, fleet))
    yield Row(
        f"{WAITS} different fleet waits on {FLEET:,} VMs",
        f"{megabytes:.0f} MB more; other requests p99 {slowest * 1000:.0f} ms",
        "none open",
        "50 MB more; p99 100 ms",
        megabytes <= 50 and slowest <= 0.1,
    )
