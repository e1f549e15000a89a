"""The pollers against the emulator, over HTTP."""

import time

import pytest
from sqlalchemy import select

from broker.store.tables import Instance
from tests.support.broker import (
    KEY,
    LABELS,
    PROJECT,
    SOURCE,
    STATUS,
    ZONE,
    eventually,
    new_key,
)

OTHER_ZONE = "europe-west1-b"
# Nothing is listed or read a second time unless it is requested.
ON_REQUEST = {"speed": 1, "list_seconds": 600, "settled_seconds": 600}


def reads(cloud, **query):
    return cloud.calls(method="getGuestAttributes", **query)


def let_listings_pass(cloud, count=4):
    since = time.time()
    eventually(lambda: len(cloud.calls(method="aggregatedList", since=since)) >= count)


def a_listing_hangs(cloud):
    listings = cloud.calls(method="aggregatedList")
    return any(call.status is None and time.time() > call.time + 0.5 for call in listings)


def source(broker, index=0):
    return broker.get("/v1/sources")["sources"][index]


def refresh(broker, **vm):
    assert broker.http.post("/v1/refresh", json=vm).status_code == 202


def test_every_page_of_every_project_is_found_and_no_unselected_vm_is_read(start_broker, cloud):
    cloud.configure(pages="some_empty")
    specs = [
        {"project": project, "zone": (ZONE, OTHER_ZONE)[n % 2], "name": f"vm-{n}", "labels": labels}
        for project, labels, count in [
            (PROJECT, LABELS, 620),
            ("example.com:lab", {"role": "any"}, 3),
        ]
        for n in range(count)
    ]
    cloud.create_many([*specs, {"project": PROJECT, "zone": ZONE, "name": "private"}])
    broker = start_broker(sources=[SOURCE, {"project": "example.com:lab", "labels": {"role": "*"}}])
    refresh(broker, project=PROJECT, zone=ZONE, name="private")
    eventually(lambda: [source(broker, n)["instances"] for n in (0, 1)] == [620, 3])
    eventually(lambda: cloud.calls(method="get", name="private"))
    let_listings_pass(cloud)
    assert reads(cloud, name="private") == []
    assert broker.get("/v1/instances", name="private")["instances"] == []


def test_booting_vms_go_first_and_the_budget_holds(start_broker, cloud, boot):
    for n in range(60):
        boot(f"old-{n}", age_seconds=9999)
    for n in range(6):
        boot(f"new-{n}")
    start_broker(compute={"speed": 1, "list_seconds": 1, "calls_per_minute": 120})
    eventually(lambda: any(call.name.startswith("old") for call in reads(cloud)))
    assert {call.name[:3] for call in reads(cloud)[:6]} == {"new"}
    assert len(cloud.calls(zone=ZONE)) <= 120


def test_a_refresh_looks_up_a_vm_that_no_listing_has_shown(start_broker, boot):
    broker = start_broker(compute=ON_REQUEST)
    eventually(lambda: source(broker)["health"] == "ok")
    vm = boot(attributes={KEY: new_key()})
    refresh(broker, project=PROJECT, zone=ZONE, name=vm.name)
    assert broker.await_key(vm, "approved")


def test_a_sign_in_attempt_counts_only_for_a_vm_with_no_key(start_broker, boot, cloud):
    keyed, keyless = (
        boot("keyed", attributes={KEY: new_key()}, age_seconds=9999),
        boot(age_seconds=9999),
    )
    broker = start_broker(compute=ON_REQUEST | {"list_seconds": 0.2})
    broker.await_key(keyed, "held")
    eventually(lambda: broker.instance(keyless)["read_at"])
    since = time.time()
    cloud.publish(keyless, KEY, new_key())
    for minion_id in [*(f"invented-{n}" for n in range(50)), broker.instance(keyed)["minion_id"]]:
        refresh(broker, minion_id=minion_id)
    refresh(broker, minion_id=broker.instance(keyless)["minion_id"])
    broker.await_key(keyless, "held")
    assert {call.name for call in cloud.calls(zone=ZONE, since=since)} == {keyless.name}


@pytest.mark.parametrize("method", ["getGuestAttributes", "get"])
def test_a_refresh_outlives_one_failed_call(start_broker, boot, cloud, method):
    vm = boot(attributes={STATUS: "ready"})
    broker = start_broker(compute=ON_REQUEST)
    eventually(lambda: (broker.instance(vm) or {}).get("read_at"))
    cloud.publish(vm, KEY, new_key())
    since = time.time()
    cloud.fault(method=method, times=1)
    refresh(broker, project=PROJECT, zone=ZONE, name=vm.name)
    broker.await_key(vm, "approved")
    failed, again = cloud.calls(method=method, since=since)[:2]
    assert again.time - failed.time < 5  # the least that a routine retry is put off


def test_a_vm_that_lost_its_labels_makes_way_for_its_successor(start_broker, boot, cloud):
    old = boot(attributes={KEY: new_key()})
    broker = start_broker(compute={"speed": 1, "settled_seconds": 3600})
    broker.await_key(old, "approved")
    cloud.relabel(old, {})
    eventually(lambda: broker.instance(old)["flags"])
    cloud.delete(old)
    assert broker.await_key(boot(attributes={KEY: new_key()}), "approved")


def test_attributes_enabled_for_a_whole_project_are_noticed(start_broker, boot, cloud):
    cloud.configure(fingerprint_on_project_metadata="kept")
    cloud.set_project_metadata(PROJECT, {"enable-guest-attributes": "FALSE"})
    vm = boot(guest_attributes=None, age_seconds=9999)
    broker = start_broker()
    assert eventually(lambda: broker.instance(vm))["stage"] == "attributes_disabled"
    cloud.set_project_metadata(PROJECT, {"enable-guest-attributes": "TRUE"})
    cloud.publish(vm, KEY, new_key())
    eventually(lambda: broker.instance(vm)["stage"] == "not_approved")


def test_refreshing_without_end_stays_within_a_vms_reads(start_broker, boot, cloud):
    vm = boot(status="TERMINATED")
    broker = start_broker(compute=ON_REQUEST)
    began = time.monotonic()
    for _ in range(40):
        refresh(broker, project=PROJECT, zone=ZONE, name=vm.name)
        time.sleep(0.02)
    eventually(lambda: len(reads(cloud)) > 1)
    assert len(reads(cloud)) <= 3 + (time.monotonic() - began) / 10


def test_a_successors_value_is_never_stored_under_its_predecessor(broker, boot, cloud):
    old = boot()
    eventually(lambda: (broker.instance(old) or {}).get("read_at"))
    listing = cloud.fault("hang", method="aggregatedList")
    eventually(lambda: a_listing_hangs(cloud))
    new = cloud.recreate(old)
    cloud.publish(new, KEY, new_key())
    broker.await_key(new, "approved")
    cloud.clear_faults(listing)
    eventually(lambda: broker.instance(old) is None)
    about_old = [e["type"] for e in broker.events() if e["data"]["instance_id"] == old.instance_id]
    assert about_old == ["instance.discovered", "instance.deleted"]


def test_a_listing_confirms_a_change_when_gets_fail(broker, boot, cloud):
    vm = boot()
    eventually(lambda: broker.instance(vm))
    cloud.fault(method="get")
    cloud.publish(vm, KEY, new_key())
    assert broker.await_key(vm, "approved")


@pytest.mark.parametrize(
    "fault",
    [
        {"kind": "empty_listing"},
        {"kind": "unreachable", "zone": ZONE},
        {"kind": "no_permission"},
        {"kind": "drop"},
        {"status": 500},
        {
            "status": 404,
            "reason": "notFound",
            "message": "The resource 'projects/acme-prod' was not found",
        },
    ],
    ids=lambda fault: str(fault.get("kind") or fault["status"]),
)
def test_no_fault_revokes_a_key_or_loses_a_value(broker, boot, cloud, fault):
    vm = boot(attributes={KEY: new_key()})
    key = broker.await_key(vm, "approved")
    cloud.fault(**fault)
    let_listings_pass(cloud, 6)
    assert broker.keys() == [key]
    cloud.clear_faults()
    eventually(lambda: source(broker)["health"] == "ok")
    assert {event["type"] for event in broker.events()} <= {
        "instance.discovered",
        "attribute.set",
        "key.approved",
        "source.failing",
        "source.recovered",
        "zone.failing",
        "zone.recovered",
    }


def test_a_vm_that_proves_to_exist_gets_its_key_back(broker, boot, cloud):
    vm = boot(attributes={KEY: new_key()})
    key = broker.await_key(vm, "approved")
    cloud.delete(vm)
    broker.await_key(vm, "revoked")
    boot(instance_id=vm.instance_id)
    assert broker.await_key(vm, "approved")["fingerprint"] == key["fingerprint"]


def test_a_hung_zone_and_a_failing_project_hold_up_no_other(start_broker, boot, cloud):
    for n in range(80):
        boot(f"hung-{n}", zone=OTHER_ZONE)
    cloud.fault("hang", zone=OTHER_ZONE, method="getGuestAttributes")
    cloud.fault("no_permission", project="denied")
    broker = start_broker(sources=[{**SOURCE, "project": "denied"}, SOURCE])
    eventually(lambda: len(reads(cloud, zone=OTHER_ZONE)) >= 32)
    broker.await_key(boot(attributes={KEY: new_key()}), "approved")

    [fault] = source(broker)["faults"]
    assert "Grant the broker's service account compute.instances.list in denied" in fault["detail"]
    cloud.clear_faults()
    eventually(lambda: source(broker)["health"] == "ok")
    told = broker.events(types=["source.failing", "source.recovered"], source="denied")
    assert [event["type"] for event in told] == ["source.failing", "source.recovered"]


def test_a_quota_error_slows_its_region_and_is_not_missing_data(broker, boot, cloud):
    vm = boot(attributes={"app/a": "1"})
    eventually(lambda: (broker.instance(vm) or {}).get("guest_attributes"))
    cloud.fault("quota", zone=ZONE)
    eventually(lambda: source(broker)["calls"].get("europe-west1", {}).get("quota_errors"))
    broker.await_key(boot("far", zone="us-east1-b", attributes={KEY: new_key()}), "approved")
    assert broker.instance(vm)["guest_attributes"] == {"app": {"a": "1"}}
    assert "calls_per_minute" in broker.instance(vm)["read_fault"]


@pytest.mark.parametrize(
    "fault",
    [
        None,
        {"status": 503},
        {"kind": "unreachable", "zone": ZONE},
        {"kind": "no_permission", "method": "getGuestAttributes"},
    ],
)
def test_time_in_which_the_broker_could_not_poll_makes_no_key_late(
    start_broker, boot, cloud, fault
):
    broker = start_broker(sources=[{**SOURCE, "approve_within_seconds": 600}])
    eventually(lambda: source(broker)["health"] == "ok")
    cloud.fault(**fault) if fault else broker.stop()
    # Three seconds short of late, and then four in which the broker is blind.
    vm = boot(attributes={KEY: new_key(), STATUS: "ready"}, age_seconds=597)
    time.sleep(4)
    cloud.clear_faults() if fault else broker.start()
    assert eventually(lambda: broker.keys(vm))[0]["reasons"] == []


def test_a_fault_of_a_rare_call_clears_once_it_is_fixed(broker, boot, cloud):
    vm = boot()
    eventually(lambda: broker.instance(vm))
    cloud.fault("no_permission", method="get")
    refresh(broker, project=PROJECT, zone=ZONE, name=vm.name)
    eventually(lambda: source(broker)["health"] == "failing")
    cloud.clear_faults()
    eventually(lambda: source(broker)["health"] == "ok")


def test_a_vm_that_only_the_filter_lets_through_is_looked_up_once(start_broker, boot, cloud):
    vm = boot(labels={"salt": ""})
    broker = start_broker(sources=[{**SOURCE, "labels": {"salt": ""}}])
    eventually(lambda: broker.instance(vm))
    boot("other")
    let_listings_pass(cloud, 8)
    assert [call.method for call in cloud.calls(name="other", zone=ZONE)] == ["get"]


def test_stored_vms_get_the_facts_that_an_earlier_release_did_not_store(broker, boot, cloud):
    vm = boot(group="web", age_seconds=9999)
    eventually(lambda: broker.instance(vm))
    broker.stop()
    with broker.open_database() as database, database.write() as tx:
        row = tx.session.scalars(select(Instance)).one()
        row.group, row.etag = None, cloud.describe(vm)["fingerprint"]
    broker.start()
    eventually(lambda: broker.instance(vm)["group"] == "web")
