"""Real Salt masters of each version, following a broker that polls a settled fleet."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx

from benchmarks.harness import (
    Row,
    emulated_cloud,
    median_seconds,
    percentile,
    running_broker,
    seconds,
)
from benchmarks.seeding import rsa_like_key, settled
from broker.emulator import VM, Control
from broker.salt.engine import key_files
from tests.salt.folders import Folders
from tests.salt.records import record
from tests.support.broker import KEY, LABELS, PROJECT, ZONE, Broker
from tests.support.salt import Master, Minion, eventually
from tests.support.tools import SALT_VERSIONS

KEYS = 1000
SIGN_INS = 40
STARTS = 3
JOINS = 20


def run() -> Iterator[Row]:
    yield _full_check()
    with emulated_cloud() as cloud, running_broker(cloud, settled(KEYS)) as broker:
        engine = {"url": broker.url, "token": broker.create_token("masters", "salt")}
        fleet = broker.keys(state="approved")
        for version in SALT_VERSIONS:
            with Master(version, engine) as master:
                yield from _bulk(broker, master, fleet)
                vms = _booting(cloud, broker, f"v{version}", SIGN_INS + STARTS + JOINS)
                yield _sign_ins(cloud, broker, master, vms[:SIGN_INS])
                yield _starts(cloud, master, vms[SIGN_INS:-JOINS])
                yield _joins(cloud, broker, master, vms[-JOINS:])


def _full_check() -> Row:
    """The engine's own work on a listing, in this process, with no broker and no Salt."""

    def check(count: int) -> float:
        history = [
            record(what, f"K{n}", 2 * n + (what == "gone"), vm=str(n))
            for n in range(count + 1)
            for what in ("approved", "gone")
        ][:-1]
        with tempfile.TemporaryDirectory() as folder:
            master = key_files.Master(Folders(Path(folder)))
            master.apply(history)
            listing = history[1::2] + history[-1:]
            return median_seconds(lambda: (master.approvals(), master.apply(listing, ["web"])))

    few, many = check(100), check(1000)
    return Row(
        "The engine's full check, with one name re-created 1,000 times",
        f"{many * 1000:.0f} ms, {many / few:.1f}x",
        f"100 times: {few * 1000:.1f} ms",
        "Linear: within 12x",
        many <= 12 * few,
    )


def _bulk(broker: Broker, master: Master, fleet: list[dict]) -> Iterator[Row]:
    def installed(count: int, since: float) -> tuple[float, float]:
        """Seconds until the last key was in place, and until its event had crossed the bus."""
        while len(accepts := master.events("salt/key", act="accept")) < count:
            time.sleep(0.5)
        written = max((master.pki / "minions" / key["minion_id"]).stat().st_ctime for key in fleet)
        return written - since, accepts[count - 1]["at"] - since

    listed = len(broker.keys(state="approved"))
    master.start()
    from_listing = installed(listed, since=master.events("recording")[0]["at"])

    fields = ("project", "zone", "instance_id", "fingerprint")
    everyone = {"keys": [{field: key[field] for field in fields} for key in fleet]}
    broker.http.post("/v1/keys/reject", json=everyone).raise_for_status()
    eventually(lambda: not any(master.key(key["minion_id"]) for key in fleet))
    eventually(lambda: _has_caught_up(broker, master))
    with master.frozen():  # so that the time is the master's, not that of making the decisions
        approval = {**everyone, "waive": ["too_late"]}
        broker.http.post("/v1/keys/approve", json=approval).raise_for_status()
        thawed = time.time()
    from_feed = installed(listed + KEYS, since=thawed)
    eventually(lambda: _has_caught_up(broker, master))

    def by_hand(minion_id: str) -> float:
        master.put_key(minion_id, rsa_like_key(), "minions_pre")
        took = seconds(lambda: master.command("salt-key", "-y", "-a", minion_id))
        assert master.key(minion_id)
        return took

    each = statistics.median(by_hand(f"by-hand-{n}") for n in range(5))
    for how, (took, announced) in (("a first listing", from_listing), ("the feed", from_feed)):
        yield Row(
            f"{KEYS:,} approved keys onto a master, from {how} (Salt {master.version})",
            f"{took:.2f} s, {each * KEYS / took:.0f}x faster; last event at {announced:.2f} s",
            f"`salt-key -a`: {each:.2f} s a key",
            "300x faster",
            each * KEYS / took >= 300,
        )

    for n in range(KEYS):
        master.put_key(f"pending-{n}", rsa_like_key(), "minions_pre")
    at_once = seconds(lambda: master.command("salt-key", "-y", "-A"))
    assert all(master.key(f"pending-{n}") for n in range(KEYS))
    announced = max(from_listing[1], from_feed[1])
    yield Row(
        f"The slower of those two, until its last event (Salt {master.version})",
        f"{announced:.2f} s, {at_once / announced:.1f}x as fast",
        f"`salt-key -A` on {KEYS:,} pending keys: {at_once:.2f} s",
        "Faster",
        announced < at_once,
    )


def _has_caught_up(broker: Broker, master: Master) -> bool:
    masters = broker.get("/v1/masters")["masters"]
    return any(m["name"] == master.name and m["lag"] == 0 for m in masters)


def _booting(cloud: Control, broker: Broker, prefix: str, count: int) -> list[VM]:
    """New VMs that the broker has read once, and found without a key."""
    place = {"project": PROJECT, "zone": ZONE, "labels": LABELS}
    vms = cloud.create_many({**place, "name": f"{prefix}-{n}"} for n in range(count))
    for vm in vms:
        eventually(lambda vm=vm: (broker.instance(vm) or {}).get("read_at"))
    return vms


def _minion_id(vm: VM) -> str:
    return f"{vm.name}.{vm.zone}.c.{vm.project}.internal"


def _sign_ins(cloud: Control, broker: Broker, master: Master, vms: list[VM]) -> Row:
    times, baseline = [], []
    with Minion(master, "any-id") as minion, httpx.Client(trust_env=False) as http:
        minion.sign_in_as("warm-up")
        for vm in vms:
            after = broker.get("/v1/keys", name=vm.name)["revision"]
            began = time.perf_counter()
            cloud.publish(vm, KEY, rsa_like_key())
            minion.sign_in_as(_minion_id(vm))
            feed = broker.get("/v1/events", after=after, types="key.approved", wait=30)
            times.append(time.perf_counter() - began)
            assert feed["events"][0]["data"]["name"] == vm.name

            url = (
                f"{cloud.url}/compute/v1/projects/{vm.project}/zones/{vm.zone}/instances/{vm.name}"
            )
            began = time.perf_counter()
            http.get(f"{url}/getGuestAttributes?queryPath=salt/").raise_for_status()
            http.get(url).raise_for_status()
            baseline.append(time.perf_counter() - began)
    worst, two_calls = percentile(times, 99), statistics.median(baseline)
    return Row(
        f"Key published → approved, when the minion tries to sign in (Salt {master.version})",
        f"median {statistics.median(times):.2f} s; p99 {worst:.2f} s, {worst / two_calls:.1f}x",
        f"Two API calls: {two_calls:.2f} s",
        "p99 within 3x",
        worst <= 3 * two_calls,
    )


def _starts(cloud: Control, master: Master, vms: list[VM]) -> Row:
    def until_ping(minion: Minion) -> tuple[float, float]:
        """And until it signed in, which leaves out the `salt` command's own start."""
        began = time.perf_counter()
        minion.start()
        eventually(lambda: master.starts(minion.id))
        signed_in = time.perf_counter() - began
        assert "True" in master.command("salt", minion.id, "test.ping").stdout
        return time.perf_counter() - began, signed_in

    times, baseline = [], []
    for vm in vms:
        with Minion(master, f"known-{vm.name}") as minion:
            master.put_key(minion.id, minion.public_key)
            baseline.append(until_ping(minion))
        with Minion(master, _minion_id(vm)) as minion:
            cloud.publish(vm, KEY, minion.public_key)  # in the guest script's order
            times.append(until_ping(minion))
    took, signed_in = map(statistics.median, zip(*times, strict=True))
    known, known_signed_in = map(statistics.median, zip(*baseline, strict=True))
    return Row(
        f"Minion started → `salt ID test.ping` answers (Salt {master.version})",
        f"{took:.2f} s, {took / known:.2f}x; signed in at {signed_in:.2f} s",
        f"Its key accepted beforehand: {known:.2f} s; signed in at {known_signed_in:.2f} s",
        "Within 2x",
        took <= 2 * known,
    )


def _joins(cloud: Control, broker: Broker, master: Master, vms: list[VM]) -> Row:
    """From the master's `salt/auth` event for a real minion, to the answer to an open wait."""
    times = []
    for vm in vms:
        with Minion(master, _minion_id(vm)) as minion:
            cloud.publish(vm, KEY, minion.public_key)
            broker.wait("key", vm).raise_for_status()
            eventually(lambda: master.key(minion.id))
            minion.start()  # it takes far longer to start than the wait does to open
            broker.wait("joined", vm).raise_for_status()
            answered = time.time()
            signed_in = eventually(lambda: master.events("salt/auth", act="accept", id=minion.id))
            times.append(answered - signed_in[0]["at"])
    worst = percentile(times, 99)
    return Row(
        f"A minion signs in → a wait for `joined` is answered (Salt {master.version})",
        f"median {statistics.median(times):.2f} s; p99 {worst:.2f} s",
        "",
        "p99 0.5 s",
        worst <= 0.5,
    )
