"""Approving, banning and adopting VMs that all publish one key, as clones of a bad image do."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from benchmarks import seeding
from benchmarks.harness import Row, emulated_cloud, running_broker, seconds
from tests.support.broker import KEY, SOURCE, Broker

FEW, MANY = 100, 1000
ADDRESS = ("project", "zone", "instance_id", "fingerprint")


def run() -> Iterator[Row]:
    few, many = _measure(FEW), _measure(MANY)
    for work, (took, longest_wait) in many.items():
        ratio = took / few[work][0]
        yield Row(
            f"{work} {MANY:,} VMs that share one key",
            f"{took:.1f} s; another write took {longest_wait * 1000:.0f} ms at most",
            f"{FEW} such VMs: {few[work][0]:.2f} s ({ratio:.1f}x)",
            "5 s, and linear (12x). No other write waits 250 ms",
            took <= 5 and ratio <= 12 and longest_wait < 0.25,
        )


def _measure(count: int) -> dict[str, tuple[float, float]]:
    with _held_clones(count) as broker:
        keys = [{field: key[field] for field in ADDRESS} for key in broker.keys()]
        approving = _timed(broker, lambda: _preview_and_confirm(broker, "approve", keys))
        banning = _timed(broker, lambda: _preview_and_confirm(broker, "ban", keys))
        assert len(broker.keys(state="revoked")) == count
    with _held_clones(count) as broker:
        accepted = [{f: key[f] for f in ("minion_id", "public_key")} for key in broker.keys()]

        def compare_and_adopt() -> None:
            for confirm in (False, True):
                broker.http.post("/v1/adoptions", json={"keys": accepted, "confirm": confirm})

        adopting = _timed(broker, compare_and_adopt)
        assert len(broker.keys(state="approved")) == count
    return {"Approving": approving, "Banning": banning, "Adopting": adopting}


@contextmanager
def _held_clones(count: int) -> Iterator[Broker]:
    fleet = seeding.settled(count, **{KEY: seeding.rsa_like_key()})
    sources = [{**SOURCE, "service_accounts": []}]
    with emulated_cloud() as cloud, running_broker(cloud, fleet, sources=sources) as broker:
        assert len(broker.keys(state="held")) == count
        yield broker


def _preview_and_confirm(broker: Broker, action: str, keys: list[dict]) -> None:
    body = {"keys": keys, "waive": ["service_account", "duplicate_key"]}
    preview = broker.http.post(f"/v1/keys/{action}/preview", json=body).json()
    body["confirmation"] = preview["confirmation"]
    outcomes = broker.http.post(f"/v1/keys/{action}", json=body).json()["keys"]
    assert sum(outcome["done"] for outcome in outcomes) == len(keys)


def _timed(broker: Broker, work: Callable[[], None]) -> tuple[float, float]:
    """How long the work takes, and the slowest of the small writes made meanwhile."""
    waits, done = [], threading.Event()
    other = broker.client(broker.token)

    def write() -> None:
        token = {"name": f"writer-{time.time_ns()}", "scope": "read"}
        other.post("/v1/tokens", json=token).raise_for_status()

    def keep_writing() -> None:
        while not waits or not done.wait(0.05):
            waits.append(seconds(write))

    write()
    writer = threading.Thread(target=keep_writing)
    writer.start()
    try:
        took = seconds(work)
    finally:
        done.set()
        writer.join()
    return took, max(waits)
