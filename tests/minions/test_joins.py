"""What the broker makes of masters' reports. The masters are played over HTTP."""

import pytest

from broker.store.tables import Instance
from tests.support.broker import (
    KEY,
    LABELS,
    SOURCE,
    STATUS,
    eventually,
    new_key,
    on_both_databases,
    path_of,
)
from tests.support.master import PlayedMaster, now

ONE_KEY, OTHER_KEY = (":".join([pair] * 32) for pair in ("aa", "bb"))


@pytest.fixture
def minion(broker, boot):
    """A VM whose key is approved, and whose script has finished."""

    def minion(name="web-1", **spec):
        vm = boot(name, attributes={KEY: new_key(), STATUS: "ready"}, **spec)
        broker.await_key(vm, "approved")
        return vm

    return minion


def why(broker, vm):
    return broker.get(f"{path_of(vm)}/why")


def state(broker, vm):
    """The stage, and whether a wait for `ready` is over."""
    with broker.open_database() as database, database.read() as db:
        ready = db.session.get(Instance, f"{vm.project}/{vm.zone}/{vm.instance_id}").ready
    return broker.instance(vm)["stage"], ready


@on_both_databases
def test_a_minion_must_join_while_a_master_reports_for_it(broker, minion):
    vm, master = minion(), PlayedMaster(broker)
    assert state(broker, vm) == ("not_installed", True)
    for revision in (0, 10**9):  # behind, and of a history that a restore has undone
        master.install(revision=revision)
        assert state(broker, vm) == ("not_installed", False)
    master.install()
    assert state(broker, vm) == ("not_joined", False)
    assert [link["name"] for link in why(broker, vm)["links"] if not link["ok"]] == ["joined"]
    for _ in range(2):
        master.join(vm)
        assert state(broker, vm) == ("ready", True)
    [event] = broker.events(types="minion.joined")
    assert (event["data"]["master"], event["data"]["instance_id"]) == ("salt-1", vm.instance_id)
    assert event["data"]["joined_at"] == broker.instance(vm)["joined_at"]

    PlayedMaster(broker, "salt-2").install()
    broker.http.delete(master.path).raise_for_status()
    assert state(broker, vm) == ("not_joined", False)
    broker.http.delete("/v1/masters/salt-2").raise_for_status()
    assert state(broker, vm) == ("not_installed", True)


def test_a_join_outlasts_a_reboot_but_not_its_key_or_its_vm(broker, cloud, minion):
    vm, master = minion(), PlayedMaster(broker)
    master.highstate(vm)
    [old] = broker.keys(vm)
    cloud.reboot(vm)
    cloud.publish(vm, KEY, text := new_key())
    new = broker.await_key(vm, "held")["fingerprint"]
    master.report(vm, fingerprint=new, joined_at=now())  # not approved, so it says nothing
    assert state(broker, vm) == ("ready", True)

    broker.act(vm, "approve", new).raise_for_status()
    master.install()
    master.report(vm, fingerprint=old["fingerprint"], joined_at=now())
    assert state(broker, vm) == ("not_joined", False)
    assert broker.instance(vm)["highstate"]["ok"]
    master.join(vm)

    successor = cloud.recreate(vm)
    cloud.publish(successor, STATUS, "ready")
    cloud.publish(successor, KEY, text)
    broker.await_key(successor, "approved")
    master.install()
    master.report(vm, fingerprint=new, joined_at=now())
    assert state(broker, successor) == ("not_joined", False)
    assert broker.instance(successor)["highstate"] is None


def test_upgrading_an_engine_leaves_a_working_fleet_ready(broker, minion):
    old, upgraded = minion("old"), PlayedMaster(broker, "upgraded")
    upgraded.install()
    PlayedMaster(broker, engine_version=1).install()  # the minion may be on this one alone
    assert state(broker, old) == ("ready", True)
    [outdated, current] = broker.get("/v1/masters")["masters"]
    assert (outdated["outdated"], current["outdated"], current["warnings"]) == (True, False, [])
    assert "Install it again" in outdated["warnings"][0]

    new = minion("new")
    PlayedMaster(broker).install()
    assert (state(broker, old), state(broker, new)) == (("ready", True), ("not_joined", False))
    assert broker.instance(old)["joined_at"] is None
    assert "No master has confirmed" in why(broker, old)["warnings"][0]


def test_a_vm_that_is_no_minion_is_ready_when_it_says_so(broker, boot, minion, cloud):
    PlayedMaster(broker).install()
    plain = boot("plain", attributes={STATUS: "ready"})
    held = boot("held", attributes={KEY: new_key(), STATUS: "ready"}, age_seconds=86_400)
    keyless = boot("keyless", attributes={STATUS: "ready"}, metadata={"bootstrap-salt-master": "s"})
    for vm in (plain, held, keyless):
        eventually(lambda: (broker.instance(vm) or {}).get("read_at"))  # noqa: B023
    assert state(broker, plain) == ("ready", True)
    assert state(broker, keyless) == ("no_key", False)
    assert state(broker, held) == ("not_approved", False)
    cloud.publish(held, STATUS, "failed: no disk")
    eventually(lambda: state(broker, held) == ("failed", False))


@on_both_databases
def test_each_highstate_is_recorded_once_and_a_success_clears_a_failure(broker, minion):
    vm, one, peer = minion(), PlayedMaster(broker), PlayedMaster(broker, "salt-2")
    for master in (one, one, peer):
        master.highstate(vm, failed=["nginx", "<b>"], jid="first")
    [warning] = why(broker, vm)["warnings"]
    assert warning.startswith("The last highstate failed in: nginx, <b>. Once that is fixed")
    one.highstate(vm)
    peer.highstate(vm, failed=["late"], at="2026-01-01T01:00:00+01:00")
    assert (broker.instance(vm)["highstate"]["ok"], why(broker, vm)["warnings"]) == (True, [])
    events = [event["data"] for event in broker.events(types="minion.highstate")]
    assert [data["failed_states"] for data in events] == [["nginx", "<b>"], [], ["late"]]
    assert events[2]["at"] == "2026-01-01T00:00:00.000000Z"


def test_why_names_a_master_that_was_not_joined_and_a_key_that_differs(broker, minion):
    vm, one = minion(), PlayedMaster(broker, fingerprint=ONE_KEY)
    PlayedMaster(broker, "salt-2", fingerprint=ONE_KEY).install()
    PlayedMaster(broker, "salt-3", fingerprint=OTHER_KEY).install()
    one.join(vm)
    same, different = why(broker, vm)["warnings"]
    assert same == "It has not joined the master salt-2."
    assert different.startswith("It has not joined the master salt-3. Its key differs from that")
    assert "that of salt-1, salt-2." in broker.get("/v1/masters")["masters"][2]["warnings"][0]


def test_a_hint_is_shown_as_unverified_until_the_minion_joins(broker, minion):
    vm, master = minion(), PlayedMaster(broker)
    master.install()
    for hint, words in (
        ({"other_id": "localhost"}, "localhost"),
        ({"other_key": ONE_KEY}, ONE_KEY),
    ):
        master.report(vm, hint={"at": now(), **hint})
        [warning] = why(broker, vm)["warnings"]
        assert warning.startswith("Unverified") and words in warning
    assert state(broker, vm) == ("not_joined", False)
    master.join(vm)
    assert why(broker, vm)["warnings"] == []


def test_a_limited_token_neither_reads_nor_reports_on_other_projects(broker, cloud, minion):
    broker.restart(sources=[SOURCE, {**SOURCE, "project": "hidden"}])
    vm = minion()
    hidden = cloud.create("hidden", vm.zone, "db", labels=LABELS, attributes={KEY: new_key()})
    broker.await_key(hidden, "approved")
    token = broker.create_token("limited", "salt", projects=[vm.project])
    limited, shared = broker.client(token), PlayedMaster(broker, "shared")
    PlayedMaster(broker, "own", token).join(hidden)
    assert broker.events(types="minion.joined") == []

    conflict = {"minion_id": broker.keys(vm)[0]["minion_id"], "detail": "It belongs to hidden/db."}
    for said in ({"problem": "No source is called 'hidden'."}, {"conflicts": [conflict]}):
        shared.install(**said)
        for path in ("/v1/masters", f"{path_of(vm)}/why"):
            assert "hidden" in broker.http.get(path).text
            text = limited.get(path).text
            assert "It reports a fault" in text and "hidden" not in text
    assert limited.post(f"{shared.path}/minions", json={"minions": []}).status_code == 404


@pytest.mark.slow
@on_both_databases
def test_one_projects_masters_cannot_stop_anothers(broker, minion):
    broker.restart(sources=[SOURCE, {**SOURCE, "project": "noisy"}])
    vm = minion()
    noisy = broker.client(broker.create_token("noisy", "salt", projects=["noisy"]))
    conflicts = [{"minion_id": f"made-up-{n}", "detail": ""} for n in range(10_000)]
    answers = [
        noisy.put(f"/v1/masters/noisy-{n}", json={"revision": 0, "conflicts": conflicts * (n < 26)})
        for n in range(51)
    ]
    PlayedMaster(broker).join(vm)
    assert state(broker, vm) == ("ready", True)
    assert [answer.status_code for answer in answers] == [204] * 50 + [409]
    assert "made-up" not in broker.http.get("/v1/masters").text


@on_both_databases
def test_the_metrics_count_running_minions_that_are_in_trouble(broker, cloud, minion):
    def metrics():
        lines = broker.http.get("/metrics").text.splitlines()
        return [line for line in lines if line.startswith(("broker_minions", "broker_master_out"))]

    master = PlayedMaster(broker)
    _, _, stopped = minion("new"), *(minion(name, age_seconds=700) for name in ("old", "stopped"))
    master.highstate(minion("failing"), failed=["nginx"])
    master.highstate(minion("fine"))
    cloud.stop(stopped)
    eventually(lambda: broker.instance(stopped)["status"] == "TERMINATED")
    assert metrics() == [
        'broker_master_outdated{master="salt-1"} 0.0',
        'broker_minions_not_joined{source="acme-prod"} 1.0',
        'broker_minions_highstate_failed{source="acme-prod"} 1.0',
    ]
