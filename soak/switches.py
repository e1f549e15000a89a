"""Takes a small fleet through its life, under each behaviour of Compute that is unverified."""

import tempfile
from collections.abc import Iterator

from broker.emulator import SWITCHES, Control, Emulator
from soak.result import Result
from tests.support.broker import (
    KEY,
    LABELS,
    PROJECT,
    QUICK,
    SOURCE,
    STATUS,
    ZONE,
    Broker,
    eventually,
    new_key,
)
from tests.support.serial import minion_key_line


def scenario(**switches: str) -> None:
    """Raises unless it ends as it should."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Emulator(**switches) as emulator,
        Control(emulator.url) as cloud,
        Broker(
            database=f"sqlite:///{folder}/broker.db",
            compute={"endpoint": cloud.url, **QUICK},
            sources=[SOURCE],
        ) as broker,
    ):

        def boot(name, **spec):
            return cloud.create(PROJECT, ZONE, name, labels=LABELS, **spec)

        def value(what, vm):
            return broker.wait(what, vm, instance_id=vm.instance_id).json().get("value")

        key, other_key = new_key(), new_key()
        member, plain = boot("member", group="web"), boot("plain", attributes={"app/empty": ""})
        huge = boot(
            "huge", attributes={KEY: new_key(), **{f"big/{n}": "x" * 2**18 for n in range(33)}}
        )
        assert value("app/empty", plain) == ""
        cloud.publish(member, KEY, key)
        cloud.publish(plain, KEY, other_key)
        assert (value("key", member), value("key", plain)) == (key, other_key)
        assert broker.await_key(huge, "approved")
        cloud.delete(huge)

        proving, proven = boot("proving", metadata={"bootstrap-proof": "serial"}), new_key()
        cloud.write_serial(proving, minion_key_line(proving, proven))
        cloud.publish(proving, KEY, new_key())
        assert value("key", proving) == proven
        cloud.reboot(proving)
        cloud.stop(proving)
        cloud.publish(proving, STATUS, "ready")
        assert (value(STATUS, proving), value("key", proving)) == ("ready", proven)
        cloud.delete(proving)

        cloud.unpublish(plain, "app/empty")
        eventually(lambda: "app" not in broker.instance(plain)["guest_attributes"])
        cloud.reboot(plain)
        for status in ("STOPPING", "SUSPENDED", "RUNNING"):
            cloud.set_status(plain, status)
            eventually(lambda status=status: broker.instance(plain)["status"] == status)

        for fault in ({"kind": "unreachable", "zone": ZONE}, {"kind": "quota", "times": 2}):
            seen = len(cloud.calls(method="aggregatedList"))
            cloud.fault(**fault)
            eventually(lambda seen=seen: len(cloud.calls(method="aggregatedList")) > seen + 2)
            cloud.clear_faults()
        for kind in ("no_permission", "org_policy"):
            cloud.fault(kind, method="getGuestAttributes")
            assert broker.wait("ready", plain).json()["code"] == "source_failing"
            cloud.clear_faults()
        eventually(lambda: broker.get("/v1/sources")["sources"][0]["health"] == "ok")

        # A repaired member that kept its disk is trusted again, whatever its id and its age.
        repaired = cloud.recreate(member)
        cloud.publish(repaired, KEY, key)
        cloud.publish(repaired, STATUS, "ready")
        assert (value("key", repaired), value("ready", repaired)) == (key, "ready")
        expected = [(repaired.instance_id, key), (plain.instance_id, other_key)]
        eventually(
            lambda: (
                [(k["instance_id"], k["public_key"]) for k in broker.keys(state="approved")]
                == expected
            )
        )
        revoked = {event["data"]["instance_id"] for event in broker.events(types="key.revoked")}
        deleted = {vm.instance_id for vm in (huge, proving, member)}
        assert revoked == deleted - {repaired.instance_id}


def combinations(quick: bool) -> list[dict[str, str]]:
    if quick:  # every value of every switch, but many at a time
        longest = max(map(len, SWITCHES.values()))
        return [{name: v[n % len(v)] for name, v in SWITCHES.items()} for n in range(longest)]
    return [{}, *({name: value} for name, v in SWITCHES.items() for value in v[1:])]


def run(quick: bool) -> Iterator[Result]:
    settings = combinations(quick)
    differing = []
    for switches in settings:
        try:
            scenario(**switches)
        except AssertionError as error:
            differing.append(f"{switches}: {error}")
    seen = "; ".join(differing) or f"the same results in {len(settings)} runs"
    yield Result(f"Each of {len(SWITCHES)} unverified behaviours, every way", seen, not differing)
