"""Proof by root, through the emulated serial port. tests/boots has it on real boots."""

import pytest

from tests.support.broker import KEY, SOURCE, STATUS, eventually, new_key
from tests.support.serial import minion_key_line

PROOF = {"bootstrap-proof": "serial"}


@pytest.fixture
def vouch(cloud):
    """Publish a new key as the guest script does."""

    def vouch(vm):
        key = new_key()
        cloud.write_serial(vm, minion_key_line(vm, key))
        cloud.publish(vm, KEY, key)
        return key

    return vouch


def approved(broker, vm):
    return [key["public_key"] for key in broker.keys(vm, "approved")]


@pytest.mark.parametrize("by", ["metadata", "source"])
def test_a_key_that_is_published_first_is_held_and_the_real_one_is_approved(
    start_broker, boot, vouch, by
):
    broker = start_broker(sources=[{**SOURCE, "require_proof": by == "source"}])
    vm = boot(metadata=PROOF if by == "metadata" else {}, attributes={KEY: new_key()})
    forged = broker.await_key(vm, "held")
    assert (forged["reasons"], forged["pinned"], forged["proven"]) == (["unproven"], False, False)
    assert broker.wait("key", vm, timeout=0.3).status_code == 408
    real = vouch(vm)
    assert broker.wait("key", vm).json()["value"] == real
    assert broker.await_key(vm, "approved")["proven"]
    assert len(broker.events(types="key.approved")) == 1


def test_overwriting_the_attribute_hides_no_key(broker, boot, cloud):
    vm, real = boot(metadata=PROOF), new_key()
    cloud.write_serial(vm, minion_key_line(vm, real))
    cloud.publish(vm, KEY, new_key())
    assert broker.wait("key", vm).json()["value"] == real
    assert "unproven" in broker.await_key(vm, "held")["reasons"]

    # Nor a rotation: the attribute stays as it was, and the minion tries to sign in.
    rotated = new_key()
    cloud.write_serial(vm, minion_key_line(vm, rotated))
    broker.http.post("/v1/refresh", json={"minion_id": broker.instance(vm)["minion_id"]})
    eventually(lambda: approved(broker, vm) == [rotated])


def test_root_rotates_at_any_age_until_an_operator_turns_a_key_away(
    start_broker, boot, cloud, vouch
):
    broker, vm = start_broker(), boot(metadata=PROOF)
    vouch(vm)
    broker.await_key(vm, "approved")
    broker.restart(sources=[{**SOURCE, "approve_within_seconds": 0}])
    second = vouch(vm)
    eventually(lambda: approved(broker, vm) == [second])
    old = broker.await_key(vm, "revoked")
    assert (old["revoked_because"], old["decided_by"]) == ("replaced", None)

    cloud.publish(vm, KEY, new_key())
    broker.act(vm, "reject", broker.await_key(vm, "held")["fingerprint"]).raise_for_status()
    third = vouch(vm)
    held = broker.await_key(vm, "held")
    assert (held["public_key"], held["proven"]) == (third, True)
    assert "key_changed" in held["reasons"] and approved(broker, vm) == [second]

    broker.act(vm, "approve", held["fingerprint"]).raise_for_status()
    fourth = vouch(vm)
    eventually(lambda: approved(broker, vm) == [fourth])


def test_a_bad_port_holds_the_key_with_the_cause_and_holds_up_no_other_vm(
    broker, boot, cloud, vouch
):
    other = boot("other", metadata=PROOF)
    ports = {
        "empty": (lambda vm, key: "", "written nothing"),
        "noise": (lambda vm, key: bytes(range(256)) * 40, "only other output"),
        "flood": (lambda vm, key: minion_key_line(vm, key) + "x" * 2**20, "only other output"),
        "garbled": (
            lambda vm, key: minion_key_line(vm, key).replace("LS0t", "LS0u", 1),
            "other output",
        ),
        "copied": (lambda vm, key: minion_key_line(other, key), "another instance id"),
        "forbidden": (minion_key_line, "compute.instances.getSerialPortOutput"),
    }
    cloud.fault("no_permission", method="getSerialPortOutput", name="forbidden")
    vms = {}
    for name, (output, _) in ports.items():
        vms[name], key = boot(name, metadata=PROOF), new_key()
        cloud.write_serial(vms[name], output(vms[name], key))
        cloud.publish(vms[name], KEY, key)
        cloud.publish(vms[name], STATUS, "ready")
    for name, (_, cause) in ports.items():
        assert broker.await_key(vms[name], "held")["reasons"] == ["unproven"]
        assert cause in broker.wait("key", vms[name], timeout=0).json()["detail"]
    assert vouch(other) == broker.wait("key", other).json()["value"]
    [source] = broker.get("/v1/sources")["sources"]
    assert (source["health"], source["unreadable_ports"], source["faults"]) == ("degraded", 1, [])

    cloud.clear_faults()
    broker.await_key(vms["forbidden"], "approved")
    assert broker.get("/v1/sources")["sources"][0]["health"] == "ok"


def test_adoption_takes_only_a_key_that_root_vouched_for(start_broker, boot, cloud):
    """Under auto_accept, any process could have had its own key accepted by the master."""
    broker, key = start_broker(), new_key()
    vm = boot(metadata=PROOF, attributes={KEY: key}, age_seconds=9999)
    own_id = broker.await_key(vm, "held")["minion_id"]

    def adopt(minion_id):
        keys = [{"minion_id": minion_id, "public_key": key}]
        body = {"keys": keys, "confirm": True, "keep_ids": True}
        return broker.http.post("/v1/adoptions", json=body).json()["keys"][0]

    for found in map(adopt, (own_id, "made-up")):
        assert found["outcome"] == "refused" and "--publish" in found["detail"]
    assert approved(broker, vm) == []
    cloud.write_serial(vm, minion_key_line(vm, key))
    broker.http.post("/v1/refresh", json={"minion_id": own_id})
    eventually(lambda: adopt(own_id)["outcome"] == "adopted")


def test_a_line_that_comes_late_is_found(broker, boot, cloud, vouch):
    cloud.configure(serial_delay=1)
    vm = boot(metadata=PROOF, attributes={STATUS: "ready"})
    assert vouch(vm) == broker.await_key(vm, "approved")["public_key"]


def test_without_a_demand_the_port_is_never_read(broker, boot, cloud, vouch):
    vm = boot()
    vouch(vm)
    assert not broker.await_key(vm, "approved")["proven"]
    vouch(vm)
    assert broker.await_key(vm, "held")["reasons"] == ["key_changed"]
    assert cloud.calls(method="getSerialPortOutput") == []


def test_a_forged_key_hides_no_revocation(broker, boot, cloud, vouch):
    vm = boot(metadata=PROOF)
    vouch(vm)
    broker.act(vm, "reject", broker.await_key(vm, "approved")["fingerprint"]).raise_for_status()
    cloud.publish(vm, KEY, new_key())
    broker.await_key(vm, "held")
    answer = broker.wait("key", vm)
    assert answer.status_code == 424 and "Its key is revoked" in answer.text


def test_a_successor_cannot_rotate_a_banned_key_away(broker, boot, cloud, vouch):
    vm = boot(metadata=PROOF)
    banned = vouch(vm)
    broker.act(vm, "ban", broker.await_key(vm, "approved")["fingerprint"]).raise_for_status()
    successor = cloud.recreate(vm)
    cloud.write_serial(successor, minion_key_line(successor, banned))
    cloud.publish(successor, KEY, banned)
    broker.await_key(successor, "held")
    fresh = vouch(successor)
    [key] = eventually(lambda: [k for k in broker.keys(successor) if k["public_key"] == fresh])
    assert (key["state"], key["reasons"]) == ("held", ["key_changed"])


def test_an_unreadable_port_shows_even_if_its_vm_is_ready(broker, boot, cloud):
    cloud.fault("no_permission", method="getSerialPortOutput")
    assert broker.wait("ready", boot(metadata=PROOF, attributes={STATUS: "ready"})).is_success
    eventually(lambda: broker.get("/v1/sources")["sources"][0]["health"] == "degraded")
    assert "Serial ports can" in broker.http.get("/").text
