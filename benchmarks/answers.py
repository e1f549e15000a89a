"""How soon a wait for one VM, as Terraform makes it, is answered after the VM has published."""

import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks import guests
from benchmarks.approval import CALLS_A_SECOND, FLEET, boot
from benchmarks.harness import Row, emulated_cloud, running_broker
from benchmarks.seeding import settled
from tests.support.broker import KEY, PROJECT, STATUS

SIGNALLING = 12
BOOTING = 50


def answered_at(broker, what: str, vm) -> float:
    query = {"for": what, "project": PROJECT, "zone": vm.zone, "name": vm.name, "timeout": 300}
    broker.http.get("/v1/wait", params=query, timeout=310).raise_for_status()
    return time.time()


def signalling(cloud, broker, threads, chance) -> Iterator[float]:
    """One VM after another publishes its key and then `ready`, which is waited for."""
    for n in range(SIGNALLING):
        [vm] = guests.create(cloud, f"script-{n}", 1, proof=True)
        answer = threads.submit(answered_at, broker, "ready", vm)
        time.sleep(chance.uniform(1, 5))
        guests.publish(cloud, vm, KEY)
        time.sleep(chance.uniform(1, 11))
        published_at = guests.publish(cloud, vm, STATUS)
        yield answer.result() - published_at


def silent(cloud, broker, threads, chance) -> list[float]:
    vms = boot(cloud, "plain", [chance.uniform(20, 80) for _ in range(BOOTING)])
    answers = {vm.name: threads.submit(answered_at, broker, "key", vm) for vm in vms}
    at = {name: answer.result() for name, answer in answers.items()}
    found = (p for p in cloud.publications(PROJECT) if p.name in at and p.path == KEY)
    return [at[publication.name] - publication.time for publication in found]


def run() -> Iterator[Row]:
    chance = random.Random(11)
    with (
        ThreadPoolExecutor(BOOTING) as threads,
        emulated_cloud() as cloud,
        running_broker(cloud, settled(FLEET)) as broker,
    ):
        delays = list(signalling(cloud, broker, threads, chance))
        yield Row(
            "A wait for one VM that runs the guest script with proof: published → answered",
            f"mean {statistics.mean(delays):.2f} s, worst {max(delays):.2f} s",
            "polling every 10 s, as Google's Daisy does: 5 s, by arithmetic",
            "mean 1 s",
            statistics.mean(delays) <= 1,
        )
        delays = silent(cloud, broker, threads, chance)
        yield Row(
            f"The same for VMs that only write attributes; {BOOTING} booting among 10,000",
            f"mean {statistics.mean(delays):.1f} s, worst {max(delays):.1f} s",
            f"every VM in turn: {(FLEET + BOOTING) / CALLS_A_SECOND / 2:.0f} s, by arithmetic",
            "mean 5 s",
            statistics.mean(delays) <= 5,
        )
