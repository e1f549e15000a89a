import httpx
import pytest

from broker.waits import open_waits
from tests.support.broker import (
    KEY,
    PROJECT,
    SOURCE,
    STATUS,
    ZONE,
    eventually,
    new_key,
    on_both_databases,
)
from tests.waits.helpers import problem, saved_waits

pytestmark = on_both_databases


def test_a_wait_holds_until_the_vm_exists_and_publishes(broker, boot, cloud, later):
    waiting = later(broker.wait, "key", zone=ZONE, name="web-1")
    eventually(lambda: saved_waits(broker))
    vm, key = boot(), new_key()
    eventually(lambda: broker.instance(vm))
    assert not waiting.done()
    cloud.publish(vm, KEY, key)

    identity = {"project": PROJECT, "zone": ZONE, "name": "web-1", "instance_id": vm.instance_id}
    minion = {"minion_id": f"web-1.{ZONE}.c.{PROJECT}.internal", "value": key}
    assert waiting.result().json() == {
        "ready": True,
        "instances": [identity | minion],
        "value": key,
    }
    cloud.publish(vm, KEY, new_key())
    broker.await_key(vm, "held")
    assert broker.wait("key", vm).content == waiting.result().content
    eventually(lambda: saved_waits(broker) == 0)


def test_each_kind_of_wait_gives_its_value(broker, boot, cloud):
    vm = boot(attributes={"app/a": "", "app/b": "2", "apple/c": "3", STATUS: "ready\r\n"})
    assert broker.wait("app/a", vm).json()["value"] == ""
    assert broker.wait("app/", vm).json()["value"] == {"a": "", "b": "2"}
    assert broker.wait("app/b", vm, equals="2").json()["value"] == "2"
    assert problem(broker.wait("app/b", vm, equals="3", timeout=0.2)) == (408, "timeout")
    [ready] = broker.wait("ready", vm, include="attributes").json()["instances"]
    assert ready["guest_attributes"]["apple"] == {"c": "3"}
    brief = broker.wait("app/b", count=1, brief=True).json()
    assert brief["instances"] == [{"name": vm.name, "value": "2"}]
    assert broker.wait("app/b", vm, brief=True, include="attributes").status_code == 422
    cloud.stop(vm)
    assert broker.wait("app/b", vm).json()["value"] == "2"


def test_a_name_never_gives_a_predecessors_value(start_broker, boot, cloud):
    old = boot(attributes={"app/a": "old"})
    broker = start_broker(compute={"list_seconds": 600})
    assert broker.wait("app/a", old).json()["value"] == "old"
    new = cloud.recreate(old)
    past = "2020-01-01T00:00:00Z"
    assert problem(broker.wait("app/a", new, until=past)) == (408, "timeout")
    cloud.publish(new, "app/a", "new")
    assert broker.wait("app/a", new).json()["value"] == "new"
    assert broker.wait("app/a", new, until=past).json()["value"] == "new"
    eventually(lambda: broker.instance(old) is None)
    assert problem(broker.wait("app/a", old, instance_id=old.instance_id)) == (410, "instance_gone")
    assert problem(broker.wait("app/a", old, instance_id="12345")) == (410, "instance_gone")


def test_a_vm_deleted_during_its_wait_ends_it(broker, boot, cloud, later):
    vm = boot()
    eventually(lambda: broker.instance(vm))
    waiting = later(broker.wait, "key", vm, instance_id=vm.instance_id)
    eventually(lambda: saved_waits(broker))
    cloud.delete(vm)
    assert problem(waiting.result()) == (410, "instance_gone")


def test_a_successor_with_the_old_disk_is_waited_for(broker, boot, cloud):
    key = new_key()
    old = boot(attributes={KEY: key})
    broker.await_key(old, "approved")
    cloud.fault(method="aggregatedList")
    new = cloud.recreate(old)
    cloud.publish(new, KEY, key)
    assert problem(broker.wait("key", new, timeout=1)) == (408, "timeout")
    assert "id_taken" in broker.await_key(new, "held")["reasons"]
    cloud.clear_faults()
    assert broker.wait("key", new).json()["instances"][0]["instance_id"] == new.instance_id


def test_a_hopeless_wait_says_why(start_broker, boot):
    broker = start_broker(sources=[{**SOURCE, "service_accounts": ["minion@example.com"]}])
    cases = {
        "guest_failed": ({"attributes": {STATUS: "failed: disk full"}}, "disk full"),
        "attributes_disabled": ({"guest_attributes": False}, "enable-guest-attributes=TRUE"),
        "stopped": ({"status": "TERMINATED"}, "Start it"),
        "not_selected": ({"labels": {}}, "labels"),
        "key_held": ({"attributes": {KEY: new_key()}}, "service_account"),
    }
    for code, (spec, words) in cases.items():
        response = broker.wait("key", boot(code.replace("_", "-"), **spec))
        assert problem(response) == (424, code)
        assert words in response.json()["detail"]


def test_a_value_published_just_before_a_stop_is_given(start_broker, boot, cloud, later):
    vm = boot()
    broker = start_broker(compute={"speed": 4, "list_seconds": 0.2})
    first_read = eventually(lambda: (broker.instance(vm) or {}).get("read_at"))
    waiting = later(broker.wait, "job/result", vm)
    eventually(lambda: broker.instance(vm)["read_at"] != first_read)
    cloud.publish(vm, "job/result", "42")
    cloud.stop(vm)
    assert waiting.result().json().get("value") == "42"


def test_a_stopped_vm_is_waited_for_while_it_cannot_be_read(broker, boot, cloud, later):
    vm = boot()
    first_read = eventually(lambda: (broker.instance(vm) or {}).get("read_at"))
    waiting = later(broker.wait, "job/result", vm)
    eventually(lambda: saved_waits(broker) and broker.instance(vm)["read_at"] != first_read)
    cloud.fault(method="getGuestAttributes", status=503)
    eventually(lambda: broker.instance(vm)["read_fault"])
    cloud.stop(vm)
    eventually(lambda: broker.instance(vm)["status"] == "TERMINATED")
    [pending] = broker.wait("job/result", vm, timeout=0.5).json()["pending"]
    assert (pending["code"], waiting.done()) == ("unreadable", False)
    cloud.clear_faults()
    assert problem(waiting.result()) == (424, "stopped")


def test_a_wait_for_a_value_that_is_not_stored_names_the_cause(broker, boot):
    private = "-----BEGIN PRIVATE KEY-----\nAAAA\n-----END PRIVATE KEY-----\n"
    cases = {"oversized": {f"app/{n}": "" for n in range(1001)}, "private_key": {"app/1": private}}
    for flag, attributes in cases.items():
        vm = boot(flag.replace("_", "-"), attributes=attributes)
        eventually(lambda vm=vm: (broker.instance(vm) or {}).get("flags"))
        for what, code in (("app/1", flag), ("ready", "not_published")):
            [pending] = broker.wait(what, vm, timeout=0).json()["pending"]
            assert pending["code"] == code


def test_a_fault_that_was_mended_before_the_wait_does_not_end_it(start_broker, boot, cloud):
    vm = boot(attributes={STATUS: "failed: no disk"})
    broker = start_broker(compute={"speed": 1, "list_seconds": 600})
    assert problem(broker.wait("ready", vm)) == (424, "guest_failed")
    cloud.publish(vm, STATUS, "ready")
    assert broker.wait("ready", vm).status_code == 200


def test_only_a_lasting_fault_of_the_source_ends_a_wait(broker, boot, cloud):
    vm = boot()
    cloud.fault(status=503)
    assert problem(broker.wait("key", vm, timeout=1)) == (408, "timeout")
    cloud.clear_faults()
    cloud.fault("no_permission", method="getGuestAttributes")
    for response in (broker.wait("key", vm), broker.wait("key", count=1)):
        assert problem(response) == (424, "source_failing")
        assert "compute.instances.getGuestAttributes" in response.json()["detail"]


def test_a_fleet_is_ready_at_its_count_whatever_befalls_other_members(broker, boot, cloud, later):
    new = {"group": "web", "template": "web-v2"}
    boot("old", group="web", template="web-v1", attributes={STATUS: "ready"})
    boot("b", **new, attributes={STATUS: "ready"})
    boot("stopped", **new, status="TERMINATED", attributes={STATUS: "ready"})
    boot("failed", **new, attributes={STATUS: "failed: no"})
    slow = boot("a", **new, age_seconds=9999)
    eventually(lambda: broker.wait("ready", count=1, **new).is_success)

    def pending():
        late = broker.wait("ready", count=2, until="2020-01-01T00:00:00Z", **new).json()
        assert "value" not in late and "instances" not in late
        return {vm["name"]: vm["code"] for vm in late["pending"]}

    lacks = {"a": "not_published", "failed": "guest_failed", "stopped": "stopped"}
    eventually(lambda: pending() == lacks)
    waiting = later(broker.wait, "ready", count=2, **new)
    cloud.publish(slow, STATUS, "ready")
    assert [vm["name"] for vm in waiting.result().json()["instances"]] == ["a", "b"]


def test_bad_waits_are_refused_at_once(broker):
    assert problem(broker.wait("key", project="other", count=1)) == (404, "unknown_project")
    for query in ({}, {"name": "a"}, {"count": 1, "name": "a"}, {"count": 1, "timeout": 3601}):
        assert problem(broker.wait("key", **query)) == (422, "invalid_request")
    assert "highstate, host_keys, NAMESPACE/KEY" in broker.wait("host-keys", count=1).text
    assert problem(broker.wait("guestInventory/", count=1)) == (422, "never_stored")
    assert broker.wait("key", count=0, timeout=3600).json() == {"ready": True, "instances": []}


def test_a_full_or_stopping_broker_says_to_try_again(broker, later, monkeypatch):
    monkeypatch.setattr(open_waits, "MAX_OPEN", 1)
    waiting = later(broker.wait, "key", count=1)
    eventually(lambda: saved_waits(broker))
    assert problem(broker.wait("key", count=1)) == (503, "full")
    broker.stop()
    assert problem(waiting.result()) == (503, "stopping")
    assert waiting.result().headers["retry-after"]


def test_a_caller_that_hangs_up_frees_its_place(broker):
    with pytest.raises(httpx.ReadTimeout):
        broker.http.get(f"/v1/wait?for=key&project={PROJECT}&count=1", timeout=0.5)
    eventually(lambda: saved_waits(broker) == 0)


def test_the_feed_holds_until_an_event_passes_its_filter(broker, boot, later):
    following = later(broker.get, "/v1/events", after=0, wait=30, types="key.approved")
    boot(attributes={KEY: new_key()})
    answer = following.result()
    assert [event["type"] for event in answer["events"]] == ["key.approved"]
    assert broker.get("/v1/events", after=answer["revision"], wait=0.1)["events"] == []
