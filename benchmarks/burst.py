"""A thousand VMs boot at once among 10,000, and their minions sign in."""

import random
import time
from collections.abc import Iterator

from benchmarks import guests
from benchmarks.approval import CALLS_A_SECOND, FLEET
from benchmarks.harness import Row, emulated_cloud, running_broker
from benchmarks.seeding import settled

CROWD = 1000


def trial(proof: bool) -> Row:
    chance = random.Random(11)
    with (
        emulated_cloud() as cloud,
        running_broker(cloud, settled(FLEET)) as broker,
        guests.master_of(broker) as master,
    ):
        began = time.time()
        vms = guests.create(cloud, "crowd", CROWD, proof=proof)
        published_at = guests.boot(cloud, master, vms, [chance.uniform(20, 80) for _ in vms])
        calls = guests.calls_for_each(cloud, master, published_at, began)
    took = max(master.approved_at.values()) - min(published_at.values())
    floor = CROWD * (2 if proof else 1) / CALLS_A_SECOND
    fewest = "a read of each VM's attributes and port" if proof else "one read each"
    how = "with proof" if proof else "without proof"
    return Row(
        f"1,000 VMs boot at once, {how}: first published → all approved",
        f"{took:.0f} s ({took / floor:.2f}x); {calls}",
        f"{fewest} on the budget: {floor:.0f} s, by arithmetic",
        "within 1.3x",
        took <= 1.3 * floor,
    )


def run() -> Iterator[Row]:
    for proof in (False, True):
        yield trial(proof)
