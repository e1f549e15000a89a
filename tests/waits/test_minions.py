"""Waits for what a master reports. tests/boots has the same with real minions."""

from tests.support.broker import KEY, LABELS, SOURCE, STATUS, eventually, new_key
from tests.support.master import PlayedMaster
from tests.waits.helpers import problem


def lack(broker, what, vm):
    answer = broker.wait(what, vm, timeout=0).json()
    return [each["code"] for each in answer.get("pending", ())]


def test_a_minion_is_ready_only_once_it_has_joined(broker, boot, later):
    master = PlayedMaster(broker)
    master.install()
    vm = boot(attributes={KEY: new_key(), STATUS: "ready"})
    waits = [later(broker.wait, what, vm) for what in ("ready", "joined")]
    broker.await_key(vm, "approved")
    assert lack(broker, "ready", vm) == lack(broker, "joined", vm) == ["not_installed"]
    master.install()
    assert lack(broker, "ready", vm) == lack(broker, "highstate", vm) == ["not_joined"]
    master.join(vm)
    assert [wait.result().json()["value"] for wait in waits] == ["ready", "joined"]
    assert lack(broker, "highstate", vm) == ["no_highstate"]


def test_a_minion_with_no_key_or_a_held_one_is_not_ready(start_broker, boot):
    broker = start_broker(sources=[{**SOURCE, "service_accounts": []}])
    held = boot("held", attributes={KEY: new_key(), STATUS: "ready"})
    for what in ("ready", "joined", "highstate"):
        assert problem(broker.wait(what, held)) == (424, "key_held")
    keyless = boot(metadata={"bootstrap-salt-master": "salt"}, attributes={STATUS: "ready"})
    eventually(lambda: "names a master" in broker.wait("ready", keyless, timeout=0).text)


def test_a_failed_highstate_is_named_until_one_succeeds(broker, boot):
    master, vm = PlayedMaster(broker), boot(attributes={KEY: new_key()})
    master.highstate(vm, failed=["install-nginx"])
    one, fleet = broker.wait("highstate", vm), broker.wait("highstate", count=1, max_failed=0)
    assert [problem(one), problem(fleet)] == [(424, "highstate_failed"), (424, "fleet_failed")]
    assert "install-nginx" in one.json()["detail"] and "install-nginx" in fleet.json()["detail"]
    for failed in ([], ["later"]):
        master.highstate(vm, failed=failed)
        assert broker.wait("highstate", vm).json()["value"] == "succeeded"


def test_a_minion_that_was_cut_off_no_longer_counts(broker, boot):
    master, vm = PlayedMaster(broker), boot(attributes={KEY: new_key(), STATUS: "ready"})
    master.highstate(vm, failed=[])
    assert broker.wait("highstate", vm).status_code == 200
    broker.act(vm, "reject", broker.await_key(vm, "approved")["fingerprint"]).raise_for_status()
    for what in ("joined", "ready", "highstate"):
        assert problem(broker.wait(what, vm)) == (424, "key_held")
        assert problem(broker.wait(what, count=1, max_failed=0)) == (424, "fleet_failed")


def test_only_running_members_work_and_an_answer_can_have_their_facts(broker, boot, cloud):
    spec = {"group": "web", "template": "web-v1"}
    vms = [
        boot(name, **spec, external_ip="203.0.113.7", attributes={KEY: new_key(), STATUS: "ready"})
        for name in ("a", "b")
    ]
    for vm in vms:
        PlayedMaster(broker).highstate(vm)
    cloud.stop(vms[1])
    address = cloud.describe(vms[0])["networkInterfaces"][0]["networkIP"]
    facts = {"name": "a", "internal_ip": address, "external_ip": "203.0.113.7", "labels": LABELS}
    for what in ("ready", "joined", "highstate"):
        [member] = broker.wait(what, count=1, include="facts").json()["instances"]
        assert (facts | spec).items() <= member.items()
    assert len(broker.wait("key", count=2).json()["instances"]) == 2
    cloud.set_status(vms[0], "REPAIRING")
    eventually(lambda: "a: It is REPAIRING." in broker.wait("ready", count=1, timeout=0).text)
