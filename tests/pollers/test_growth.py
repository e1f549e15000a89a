"""New VMs are found at once and cheaply, however slow the project's listing is."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from broker.config import Source
from broker.instances.facts import Reading
from broker.instances.refresh import locate
from broker.pollers.read_state import Change, ReadState
from tests.pollers.test_polling import ON_REQUEST, let_listings_pass, reads, refresh, source
from tests.support.broker import KEY, LABELS, PROJECT, SOURCE, STATUS, ZONE, eventually, new_key
from tests.support.serial import CHANGED, minion_key_line

OLD = {"labels": LABELS, "age_seconds": 9999}
PROOF = {"bootstrap-proof": "serial"}
NO_SETTLED_READS = {"settled_seconds": 600}


def minion_id(name, zone=ZONE):
    return f"{name}.{zone}.c.{PROJECT}.internal"


def test_a_page_is_acted_on_while_the_next_one_hangs(start_broker, boot, cloud):
    cloud.configure(pages="short")
    cloud.create_members(PROJECT, ZONE, "old", "v1", 200, **OLD)
    doomed, kept = (boot(name, attributes={KEY: new_key()}) for name in ("a-doomed", "z-kept"))
    broker = start_broker(compute=ON_REQUEST)
    for vm in (doomed, kept):
        broker.await_key(vm, "approved")
    broker.stop()
    cloud.delete(doomed)
    new, since = boot("a-new", attributes={KEY: new_key()}), time.time()
    first_page = cloud.fault("late_answer", method="aggregatedList")
    broker.start()
    eventually(lambda: cloud.calls(method="aggregatedList", since=since))
    cloud.fault("hang", method="aggregatedList")
    cloud.clear_faults(first_page)
    broker.await_key(doomed, "revoked")
    broker.await_key(new, "approved")
    assert {call.name for call in cloud.calls(method="get", since=since)} == {
        doomed.instance_id,
        new.name,
    }


def test_only_the_new_vms_details_are_fetched(start_broker, cloud):
    cloud.configure(script_bytes=20_000)
    cloud.create_members(PROJECT, ZONE, "old", "v1", 200, **OLD)
    broker = start_broker(compute=NO_SETTLED_READS)
    eventually(lambda: source(broker)["instances"] == 200)
    let_listings_pass(cloud, 2)
    since = time.time()
    cloud.create_members(PROJECT, ZONE, "new", "v1", 20, **OLD)
    eventually(lambda: source(broker)["instances"] == 220)
    assert 20 * 20_000 < max(call.size for call in cloud.calls(since=since)) < 25 * 20_000
    # Details are fetched by id. A `get` by name confirms a read.
    assert [call for call in cloud.calls(method="get", since=since) if call.name.isdigit()] == []


def test_new_vms_are_found_though_listings_by_name_are_refused(broker, cloud, monkeypatch):
    monkeypatch.setattr(
        "broker.pollers.compute._filter", lambda _, names: "(((" if names else "labels.salt:*"
    )
    cloud.create_members(PROJECT, ZONE, "old", "v1", 30, **OLD)
    eventually(lambda: source(broker)["instances"] == 30)
    since = time.time()
    cloud.create_members(PROJECT, ZONE, "new", "v1", 10, **OLD)
    eventually(lambda: source(broker)["instances"] == 40)
    assert 400 in {call.status for call in cloud.calls(method="aggregatedList", since=since)}
    assert broker.events(types="source.failing") == []


@pytest.mark.parametrize(
    ("template", "given", "place"),
    [
        ("{name}.{zone}.c.{project}.internal", minion_id("web-1"), (ZONE, "web-1")),
        ("{name}.{zone}.c.{project}.internal", f"web-1.{ZONE}.c.other.internal", None),
        ("{name}.{zone}.c.{project}.internal", minion_id("web.1"), None),
        ("{name}-{zone}", f"web-eu-1-{ZONE}", (ZONE, "web-eu-1")),
        ("{zone}_{instance_id}", f"{ZONE}_123", (ZONE, "123")),
        ("{name}.{zone}.{name}", f"a.{ZONE}.a", (ZONE, "a")),
        ("{name}.{zone}.{name}", f"a.{ZONE}.b", None),
        ("{name}", "web-1", None),
    ],
)
def test_a_minion_id_says_where_its_vm_is(template, given, place):
    assert locate(Source(**SOURCE, minion_id=template), given) == place


def test_an_unlisted_vm_is_found_by_its_sign_in_and_invented_ids_cost_little(
    start_broker, boot, cloud
):
    broker = start_broker(compute=ON_REQUEST)
    eventually(lambda: source(broker)["health"] == "ok")
    vm, began = boot(attributes={KEY: new_key()}), time.time()
    refresh(broker, minion_id=minion_id(vm.name))
    broker.await_key(vm, "approved")
    assert [call.method for call in cloud.calls(name=vm.name, zone=ZONE)] == [
        "get",
        "getGuestAttributes",
        "get",
    ]

    for n in range(100):
        refresh(broker, minion_id=minion_id(f"invented-{n}"))
    awaited = boot("awaited", attributes={KEY: new_key()})
    assert broker.wait("key", awaited).status_code == 200
    guesses = [call for call in cloud.calls(method="get") if call.name.startswith("invented")]
    assert 0 < len(guesses) <= 16 + (time.time() - began) / 2


@pytest.mark.parametrize("proof", [False, True])
def test_a_minions_retries_cost_no_further_call(start_broker, boot, cloud, proof):
    broker = start_broker(compute=ON_REQUEST)
    eventually(lambda: source(broker)["health"] == "ok")
    vm = boot(metadata=PROOF if proof else {}, age_seconds=9999)
    refresh(broker, project=PROJECT, zone=ZONE, name=vm.name)
    eventually(lambda: (broker.instance(vm) or {}).get("read_at"))
    key, since = new_key(), time.time()
    cloud.write_serial(vm, minion_key_line(vm, key))
    cloud.publish(vm, KEY, key)
    held = {method: cloud.fault("hang", method=method) for method in ("getGuestAttributes", "get")}
    refresh(broker, minion_id=minion_id(vm.name))
    for method, fault in held.items():
        eventually(lambda method=method: cloud.calls(method=method, since=since))
        refresh(broker, minion_id=minion_id(vm.name))
        time.sleep(0.3)  # for it to reach the poller
        cloud.clear_faults(fault)
    eventually(lambda: broker.keys(vm))
    made = Counter(call.method for call in cloud.calls(zone=ZONE, since=since))
    assert made == Counter(getGuestAttributes=1, getSerialPortOutput=int(proof), get=1)


def test_a_sign_in_counts_again_once_the_master_has_had_time_to_install_the_key():
    state, change = ReadState(), Change(Reading({}, ""), "web-1", 0, 1, has_key=True)
    state.found_change(change)
    assert state.is_key_on_its_way(30, 60)
    state.stored(change, 30)  # in a crowd, its confirmation takes a while
    assert [state.is_key_on_its_way(now, 60) for now in (32, 35)] == [True, False]


def test_a_crowd_of_sign_ins_is_confirmed_by_listing_their_names(start_broker, cloud):
    vms = cloud.create_members(
        PROJECT, ZONE, "web", "v1", 20, labels=LABELS, metadata={"bootstrap-salt-master": "salt"}
    )
    broker = start_broker(compute=ON_REQUEST | {"speed": 4, "calls_per_minute": 60})
    eventually(lambda: source(broker)["instances"] == 20)
    for vm in vms:
        cloud.publish(vm, KEY, new_key())
        refresh(broker, minion_id=minion_id(vm.name))
    eventually(lambda: len(broker.keys(state="approved")) == 20)
    assert len(cloud.calls(method="get")) < 15


def test_a_signal_has_a_vm_read_while_it_is_waited_for(start_broker, boot, cloud):
    vm, plain = boot(metadata=PROOF, age_seconds=9999), boot("plain", age_seconds=9999)
    cloud.write_serial(vm, CHANGED)
    broker = start_broker(compute=ON_REQUEST)
    eventually(lambda: len(reads(cloud)) == 2)

    def looks():
        return cloud.calls(method="getSerialPortOutput")

    with ThreadPoolExecutor() as threads:
        waits = [threads.submit(broker.wait, STATUS, each) for each in (vm, plain)]
        eventually(lambda: len(looks()) >= 2)
        assert len(reads(cloud, name=vm.name)) == 2  # the old signal caused none
        cloud.publish(vm, STATUS, "ready")
        cloud.write_serial(vm, CHANGED)
        assert waits[0].result().json()["value"] == "ready"
        _, for_the_wait, for_the_signal = reads(cloud, name=vm.name)
        assert for_the_signal.time - for_the_wait.time < 10  # the least between routine reads
        cloud.publish(plain, STATUS, "ready")
        refresh(broker, project=PROJECT, zone=ZONE, name=plain.name)
    before = looks()
    time.sleep(2.2)
    assert len(looks()) <= len(before) + 1
    assert {call.name for call in before} == {vm.name}
