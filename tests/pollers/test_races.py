"""Calls that cross with a change, and faults that must not spread."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import RefreshError, TransportError

from tests.support.broker import KEY, LABELS, PROJECT, SOURCE, STATUS, ZONE, eventually, new_key

OTHER_ZONE = "europe-west1-b"


def test_a_value_published_just_before_a_stop_is_read(start_broker, boot, cloud):
    vm = boot(age_seconds=9999, attributes={"job/state": "running"})
    broker = start_broker(compute={"list_seconds": 2})
    eventually(lambda: [call for call in cloud.calls(method="getGuestAttributes") if call.status])
    cloud.publish(vm, "job/state", "done")
    cloud.stop(vm)
    eventually(lambda: broker.instance(vm)["guest_attributes"] == {"job": {"state": "done"}})


def test_an_answer_from_before_a_deletion_brings_nothing_back(broker, boot, cloud):
    vm = boot(attributes={KEY: new_key(), STATUS: "ready"})
    broker.await_key(vm, "approved")
    since, late = time.time(), cloud.fault("late_answer", method="get", times=1)
    broker.http.post("/v1/refresh", json={"project": PROJECT, "zone": ZONE, "name": vm.name})
    eventually(lambda: cloud.calls(method="get", since=since))
    cloud.delete(vm)
    broker.await_key(vm, "revoked")
    cloud.clear_faults(late)
    broker.await_key(boot("later", attributes={KEY: new_key()}), "approved")
    assert [event["data"]["name"] for event in broker.events(types="key.approved")] == [
        "web-1",
        "later",
    ]


def test_a_wrongly_revoked_key_that_lost_its_id_is_revoked_again_with_its_vm(broker, boot, cloud):
    old = boot(attributes={KEY: new_key()})
    broker.await_key(old, "approved")
    new = cloud.recreate(old)
    cloud.publish(new, KEY, new_key())
    broker.await_key(new, "approved")
    old = boot("renamed", instance_id=old.instance_id)
    assert "id_taken" in broker.await_key(old, "held")["reasons"]
    cloud.delete(old)
    assert broker.await_key(old, "revoked")["revoked_because"] == "gone"


def test_a_new_vm_is_read_before_a_crowd_of_deletions_is_confirmed(start_broker, boot, cloud):
    old = cloud.create_members(PROJECT, ZONE, "old", "v1", 60, labels=LABELS, age_seconds=9999)
    broker = start_broker(compute={"speed": 1, "calls_per_minute": 60})
    eventually(lambda: broker.instance(old[-1]))
    for vm in old:
        cloud.delete(vm)
    eventually(lambda: broker.events(types="instance.deleted"))
    broker.await_key(boot(attributes={KEY: new_key()}), "approved")
    assert len(broker.events(types="instance.deleted")) < 40


def test_a_vm_whose_look_up_fails_is_not_made_late_by_it(start_broker, boot, cloud):
    broker = start_broker(sources=[{**SOURCE, "approve_within_seconds": 600}])
    other = boot("other", zone="us-east1-b")
    eventually(lambda: broker.instance(other))
    cloud.fault(zone=ZONE)
    vm = boot(attributes={KEY: new_key()}, age_seconds=596)
    time.sleep(5)
    cloud.clear_faults()
    assert eventually(lambda: broker.keys(vm))[0]["reasons"] == []


def test_a_failing_or_mistyped_zone_does_not_fail_its_source(broker, boot, cloud):
    cloud.fault(zone=OTHER_ZONE, method="getGuestAttributes")
    closed = "Permission denied on 'locations/europe-west1-z' (or it may not exist)."
    cloud.fault(zone="europe-west1-z", status=403, reason="forbidden", message=closed)
    healthy = boot()
    eventually(lambda: broker.instance(healthy))
    for n in range(4):
        boot(f"unlucky-{n}", zone=OTHER_ZONE)
    with ThreadPoolExecutor() as threads:
        bystander = threads.submit(broker.wait, "key", healthy, timeout=2)
        for n in range(4):
            assert closed in broker.wait("key", zone="europe-west1-z", name=f"typo-{n}").text
        assert bystander.result().status_code == 408
    assert broker.events(types="source.failing") == []


@pytest.mark.parametrize(
    ("cause", "timeout", "status"), [(TransportError(), 2, 408), (None, 30, 424)]
)
def test_only_refused_credentials_end_a_wait(broker, boot, monkeypatch, cause, timeout, status):
    def fail(self, request, method, url, headers):
        if "/zones/" in url:
            raise RefreshError("No token.") from cause

    monkeypatch.setattr(AnonymousCredentials, "before_request", fail)
    assert broker.wait("key", boot(labels={}), timeout=timeout).status_code == status


def test_masks_go_out_in_the_form_that_compute_documents(broker, boot, cloud):
    vm = boot(attributes={KEY: new_key()})
    broker.await_key(vm, "approved")
    assert {"fields=" in call.query for call in cloud.calls(method="aggregatedList")} == {True}
