"""How soon a deleted VM's key is revoked, while 1,000 other VMs keep the budget spent."""

import asyncio
import random
import resource
import statistics
import time
from collections.abc import Iterator
from datetime import datetime

import uvloop

from benchmarks.approval import boot
from benchmarks.harness import Row, emulated_cloud, running_broker
from benchmarks.seeding import settled
from benchmarks.waits import wait_for
from tests.support.broker import eventually

CROWD = 1000
# One a second, so that they fall evenly over two intervals between listings.
DELETIONS = 20
GIVE_UP_SECONDS = 60


async def delays(cloud, broker, doomed: list[dict], awaited: list[dict]) -> list[float]:
    """From each deletion to its `key.revoked` event."""
    waits = []
    for spec in awaited:
        waits.append(asyncio.create_task(wait_for(broker, spec, "app/never")))
        await asyncio.sleep(0.003)
    await asyncio.sleep(5)  # until the budget's burst is spent
    after, deleted_at, began = broker.get("/v1/instances", limit=1)["revision"], {}, time.time()
    for n, spec in enumerate(doomed):
        await asyncio.sleep(began + n - time.time())
        cloud.delete(cloud.get(spec["project"], spec["zone"], spec["name"]))
        deleted_at[spec["name"]] = time.time()

    revoked_at: dict[str, float] = {}
    give_up_at = time.time() + GIVE_UP_SECONDS
    while len(revoked_at) < len(doomed) and time.time() < give_up_at:
        await asyncio.sleep(0.5)
        for event in broker.get("/v1/events", after=after, types="key.revoked")["events"]:
            revoked_at[event["data"]["name"]] = datetime.fromisoformat(
                event["timestamp"]
            ).timestamp()
    assert not any(wait.done() for wait in waits)
    return [revoked_at.get(name, float("inf")) - at for name, at in deleted_at.items()]


def trial(others: str) -> list[float]:
    specs = list(settled(DELETIONS if others == "boot" else DELETIONS + CROWD))
    doomed, crowd = specs[:DELETIONS], specs[DELETIONS:]
    with emulated_cloud() as cloud, running_broker(cloud, specs) as broker:
        if others == "boot":
            chance = random.Random(11)
            boot(cloud, "new", [chance.uniform(20, 80) for _ in range(CROWD)])
            eventually(lambda: broker.get("/v1/sources")["sources"][0]["instances"] > CROWD, 120)
        return uvloop.run(
            delays(cloud, broker, doomed, crowd if others == "are waited for" else [])
        )


def run() -> Iterator[Row]:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**16), most))
    quiet = trial("are settled")
    for others in ("boot", "are waited for"):
        crowded = trial(others)
        ratio = statistics.mean(crowded) / statistics.mean(quiet)
        yield Row(
            f"VM deleted → key revoked, while 1,000 others {others}",
            f"mean {statistics.mean(crowded):.1f} s ({ratio:.2f}x), worst {max(crowded):.1f} s",
            f"among settled VMs: mean {statistics.mean(quiet):.1f} s, worst {max(quiet):.1f} s",
            "within 1.5x",
            ratio <= 1.5,
        )
