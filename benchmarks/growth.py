"""A group grows by 150 among 10,000 VMs, and its minions sign in."""

import random
import statistics
import time
from collections.abc import Iterator

from benchmarks import guests
from benchmarks.approval import FLEET
from benchmarks.harness import HARD_CASE, Row, emulated_cloud, percentile, running_broker
from benchmarks.seeding import settled

GROUP = 150
ALONE = 5


def grow(cloud, master, prefix: str, delays: list[float], proof: bool) -> tuple[list[float], str]:
    """The seconds from each publication to its approval, and the calls that were made."""
    began = time.time()
    vms = guests.create(cloud, prefix, len(delays), proof=proof)
    published_at = guests.boot(cloud, master, vms, delays)
    calls = guests.calls_for_each(cloud, master, published_at, began)
    return [master.approved_at[name] - at for name, at in published_at.items()], calls


def trial(proof: bool) -> Iterator[Row]:
    chance, how = random.Random(11), "with proof" if proof else "without proof"
    with (
        emulated_cloud() as cloud,
        running_broker(cloud, settled(FLEET)) as broker,
        guests.master_of(broker) as master,
    ):
        # Until these are done, the settled fleet has had a whole minute to spend its share.
        alone, _ = grow(cloud, master, "alone", [30 + 2 * n for n in range(ALONE)], proof)
        began = time.time()
        delays = [chance.uniform(20, 80) for _ in range(GROUP)]
        took, calls = grow(cloud, master, "group", delays, proof)
        listed = sum(call.size for call in cloud.calls(method="aggregatedList", since=began))
    p99 = percentile(took, 99)
    yield Row(
        f"A group grows by {GROUP} among 10,000, {how}: published → approved",
        f"mean {statistics.mean(took):.2f} s, p99 {p99:.2f} s; {calls}",
        f"one VM at a time: median {statistics.median(alone):.2f} s",
        "p99 1 s",
        p99 <= 1,
    )
    yield Row(
        f"The bytes listed meanwhile, before compression, {how}",
        f"{listed / 1e6:.1f} MB",
        f"the new VMs' own metadata: {GROUP * HARD_CASE['script_bytes'] / 1e6:.0f} MB",
        "20 MB",
        listed <= 20e6,
    )


def run() -> Iterator[Row]:
    for proof in (True, False):
        yield from trial(proof)
