"""Emulated VMs that behave as the guest script and a minion do, at little cost in CPU."""

import heapq
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx

from benchmarks.seeding import ZONES, rsa_like_key
from broker.salt.engine.client import Broker
from broker.salt.engine.common import Outage
from broker.salt.engine.options import Options
from broker.salt.engine.refresh import Refresher
from tests.support.broker import KEY, LABELS, PROJECT, STATUS
from tests.support.serial import CHANGED, minion_key_line

# The guest script sets a minion's first pause to 0.5 s. Salt doubles it until it has passed 5 s.
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 8
READY_AFTER = 30
GIVE_UP_SECONDS = 600


def create(cloud, prefix: str, count: int, *, proof: bool) -> list:
    metadata = {"bootstrap-salt-master": "salt", "bootstrap-proof": "serial" if proof else ""}
    shared = {"project": PROJECT, "labels": LABELS, "group": prefix, "metadata": metadata}
    return cloud.create_many(
        {"zone": ZONES[n % len(ZONES)], "name": f"{prefix}-{n:04}", **shared} for n in range(count)
    )


def publish(cloud, vm, path: str) -> float:
    """Publishes a new key, or `ready`. Returns the time just before it began."""
    value, began = rsa_like_key() if path == KEY else "ready", time.time()
    if path == KEY:
        cloud.write_serial(vm, minion_key_line(vm, value))
    cloud.publish(vm, path, value)
    cloud.write_serial(vm, CHANGED)
    return began


class Master:
    """Follows the feed, and passes sign-ins on through the engine's own queues."""

    def __init__(self, broker, token_file: str) -> None:
        self.approved_at: dict[str, float] = {}
        self._refresher = Refresher(Broker(Options(url=broker.url, token_file=token_file)))
        after = broker.get("/v1/instances", limit=1)["revision"]
        threading.Thread(target=self._follow, args=[broker, after], daemon=True).start()
        for queue in (self._refresher.known, self._refresher.unknown):
            threading.Thread(target=self._work, args=[queue], daemon=True).start()

    def admits(self, vm) -> bool:
        """One attempt to sign in."""
        if vm.name not in self.approved_at:
            self._refresher.add(f"{vm.name}.{vm.zone}.c.{vm.project}.internal")
        return vm.name in self.approved_at

    def _work(self, queue) -> None:
        with suppress(Outage):  # the broker has stopped
            while True:
                queue.step()

    def _follow(self, broker, after: int) -> None:
        types = ["key.approved", "instance.discovered"]
        with suppress(httpx.TransportError):
            while True:
                feed = broker.get("/v1/events", after=after, wait=60, types=types)
                for event in feed["events"]:
                    if event["type"] == "key.approved":
                        self.approved_at[event["data"]["name"]] = time.time()
                    else:
                        self._refresher.expect(event["data"]["minion_id"])
                after = feed["revision"]


@contextmanager
def master_of(broker) -> Iterator[Master]:
    with tempfile.NamedTemporaryFile("w") as file:
        print(broker.token, file=file, flush=True)
        yield Master(broker, file.name)


def boot(cloud, master: Master, vms: list, delays: list[float]) -> dict[str, float]:
    """Each VM publishes its key after its delay, signs in until it is admitted, and gets ready.

    Returns when each published, by name, once the last has been admitted.
    """
    began, published_at, left = time.time(), {}, len(vms)
    steps = [(began + delay, n, KEY, FIRST_PAUSE) for n, delay in enumerate(delays)]
    heapq.heapify(steps)
    while left:
        due, n, step, pause = heapq.heappop(steps)
        assert due < began + GIVE_UP_SECONDS, f"{left} minions were never admitted"
        time.sleep(max(0, due - time.time()))
        if step == STATUS:
            publish(cloud, vms[n], STATUS)
            continue
        if step == KEY:
            published_at[vms[n].name] = publish(cloud, vms[n], KEY)
            heapq.heappush(steps, (due + READY_AFTER, n, STATUS, 0))
        if master.admits(vms[n]):
            left -= 1
        else:
            heapq.heappush(steps, (time.time() + pause, n, "retry", min(2 * pause, LONGEST_PAUSE)))
    return published_at


def calls_for_each(cloud, master: Master, published_at: dict[str, float], since: float) -> str:
    """The calls about a VM up to its approval, as a mean."""
    calls = Counter(
        call.time >= published_at[call.name]
        for call in cloud.calls(since=since)
        if call.name in published_at and call.time < master.approved_at[call.name]
    )
    after, before = (calls[published] / len(published_at) for published in (True, False))
    return f"{after:.2f} calls a VM, and {before:.2f} before it published"
