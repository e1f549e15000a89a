"""What is wrong with a VM shows on the front page, on its own page and in `why` alike."""

import re
from datetime import timedelta

import pytest
from sqlalchemy import update

from broker.dashboard import wording
from broker.keys.reasons import Reason
from broker.model import Flag, Stage
from broker.store.tables import Key
from tests.dashboard.reading import names, ref_of, text_of
from tests.support.broker import (
    KEY,
    LABELS,
    SOURCE,
    STATUS,
    ZONE,
    eventually,
    new_key,
    on_both_databases,
    path_of,
)
from tests.support.guest import SCRIPT
from tests.support.master import PlayedMaster
from tests.support.serial import minion_key_line
from tests.support.shell import Shell

GUEST = {"startup-script": SCRIPT.read_text(), "bootstrap-salt-master": "salt.internal"}
LONG_AGO = 200 * 86_400


def working():
    return {KEY: new_key(), STATUS: "ready"}


def link(broker, vm, name):
    eventually(lambda: (broker.instance(vm) or {}).get("read_at"))
    return next(each for each in broker.get(f"{path_of(vm)}/why")["links"] if each["name"] == name)


def absent(broker, name):
    [only] = broker.get("/v1/why", name=name)["links"]
    return only


@on_both_databases
def test_each_kind_of_trouble_needs_attention_and_leads_to_just_its_vms(
    start_broker, boot, cloud, visit
):
    broker = start_broker(sources=[{**SOURCE, "approve_within_seconds": 2 * LONG_AGO}])
    client, master = visit(broker, broker.token), PlayedMaster(broker)
    fine = {name: boot(name, attributes=working()) for name in ("id", "error", "read", "state")}
    for vm in fine.values():
        master.highstate(vm)
    boot("booting")
    boot("stopped", status="TERMINATED", age_seconds=LONG_AGO)
    eventually(lambda: len(names(client)) == 6)
    eventually(lambda: "Nothing needs your attention" in client.get("/").text)

    cloud.publish(fine["id"], "salt/minion-id", "other\0id")
    cloud.publish(fine["error"], "bootstrap/error", "apt failed")
    cloud.fault(status=500, method="getGuestAttributes", name="read")
    master.highstate(fine["state"], failed=["nginx"])
    for name in ("old-1", "old-2"):
        boot(name, age_seconds=LONG_AGO)
    broker.await_key(boot("absent", age_seconds=LONG_AGO, attributes=working()), "approved")
    master.join(boot("slow", age_seconds=LONG_AGO, metadata=GUEST, attributes={KEY: new_key()}))
    with broker.open_database() as database, database.write() as tx:
        tx.session.execute(update(Key).values(decided_at=tx.now - timedelta(minutes=3)))

    for trouble, said, listed in (
        ("wrong_id", r"id took the wrong minion id It calls itself other\x00id.", ["id"]),
        ("boot_error", "error had an error at the last boot apt failed", ["error"]),
        ("unreadable", "read can't be read Compute answered 500", ["read"]),
        ("highstate_failed", "state failed the last highstate", ["state"]),
        ("no_key", "2 VMs published no key old-1, old-2.", ["old-1", "old-2"]),
        ("not_joined", "absent never joined a master", ["absent"]),
        ("not_ready", "slow never finished starting up", ["slow"]),
    ):
        eventually(lambda said=said: said in text_of(client.get("/")))
        assert names(client, trouble=trouble) == listed
    assert 'href="/?trouble=no_key"' in client.get("/").text
    assert names(client)[-2:] == ["booting", "stopped"]

    page = text_of(client.get(f"/vms/{ref_of(fine['state'])}"))
    for said in ("Joined salt-1", "3 succeeded, 1 changed, 1 failed nginx", "state.apply"):
        assert said in page
    for name, said in (("id", "--reset-id"), ("error", "apt failed"), ("read", "broker doctor")):
        eventually(lambda n=name, said=said: said in str(broker.get("/v1/why", name=n)["warnings"]))
        assert said in text_of(client.get(f"/vms/{ref_of(fine[name])}"))

    cloud.unpublish(fine["error"], "bootstrap/error")
    master.highstate(fine["state"])
    eventually(lambda: not names(client, trouble="boot_error"))
    assert not names(client, trouble="highstate_failed")


def test_stopped_vms_are_not_counted_or_shown_as_ready(broker, boot, cloud, visit):
    members = [boot(name, group="web", attributes=working()) for name in ("a", "b", "c")]
    for vm in members:
        PlayedMaster(broker).join(vm)
    client = visit(broker, broker.token)
    eventually(lambda: "web 3 of 3 ready" in text_of(client.get("/")))
    for vm in members:
        cloud.set_status(vm, "TERMINATED")
    eventually(lambda: "web 0 of 3 ready" in text_of(client.get("/")))
    assert "VMs by stage 0 of 3 ready" in text_of(client.get("/"))
    assert (names(client, stage="ready"), names(client, stage="not_running")) == ([], list("abc"))
    page = text_of(client.get(f"/vms/{ref_of(members[0])}"))
    assert "a Not running" in page
    assert "gcloud compute instances start a" in page


def test_why_names_the_cause_that_the_facts_show(broker, boot, visit):
    no_master = {"startup-script": GUEST["startup-script"]}
    for number, (spec, cause, fix) in enumerate(
        [
            ({"status": "TERMINATED"}, "It is not running", "instances start"),
            ({"status": "SUSPENDED"}, "It is not running", "instances resume"),
            ({}, "has no start-up script", "startup-script=guest.sh"),
            ({"metadata": {"startup-script": "true"}}, "of its own", "bootstrap-script="),
            ({"metadata": no_master}, "until bootstrap-salt-master", "bootstrap-salt-master="),
            ({"metadata": GUEST}, "still booting", "broker wait"),
            ({"metadata": GUEST, "age_seconds": LONG_AGO}, "stalled", "script_runner startup"),
            ({"metadata": GUEST, "guest_attributes": None}, "attributes on", "attributes=TRUE"),
        ]
    ):
        found = link(broker, vm := boot(f"vm-{number}", **spec), "key_published")
        assert cause in found["detail"]
        assert fix in found["cure"]
        assert "add-metadata" not in found["cure"] or "bootstrap-proof=serial" in found["cure"]

    assert link(broker, vm, "attributes_enabled")["confirmed"] is False
    page = visit(broker, broker.token).get(f"/vms/{ref_of(vm)}").text
    assert re.findall(r'<li[^>]*>\s*<svg class="icon (\w+)', page)[:2] == ["good", "idle"]
    off = link(broker, boot("off", guest_attributes=False), "attributes_enabled")
    assert re.search("TRUE,bootstrap-proof=serial && .*script_runner startup", off["cure"])


def test_a_failed_script_shows_behind_a_broken_link(broker, boot, visit):
    vm = boot(age_seconds=LONG_AGO, attributes={KEY: new_key(), STATUS: "failed: no disk"})
    broker.await_key(vm, "held")
    client = visit(broker, broker.token)
    assert "web-1 failed to start no disk" in text_of(client.get("/"))
    chain = text_of(client.get(f"/vms/{ref_of(vm)}")).partition("Keys")[0]
    assert "The key is held" in chain
    assert "The VM reports: failed: no disk" in chain


def test_after_a_ban_nothing_advises_lifting_it_or_hides_it(broker, boot, cloud, visit):
    vm = boot(attributes=working())
    banned = broker.await_key(vm, "approved")["fingerprint"]
    broker.act(vm, "ban", banned).raise_for_status()
    found = link(broker, vm, "approved")
    assert "banned" in found["detail"]
    assert "unban" not in found["cure"] and "--rotate" in found["cure"]
    client = visit(broker, broker.token)
    assert banned in client.get("/review?reason=banned").text

    cloud.publish(vm, KEY, new_key())
    broker.await_key(vm, "held")
    assert "banned an earlier key" in link(broker, vm, "approved")["detail"]
    assert "banned another key of this VM" in client.get("/review").text

    broker.act(vm, "unban", banned).raise_for_status()
    row = re.search("key.unbanned.*?</tr>", client.get(f"/vms/{ref_of(vm)}").text, re.S)[0]
    assert ">banned<" not in row


def test_labelling_is_offered_only_for_a_vm_that_may_need_it(start_broker, boot, cloud, visit):
    other = {"project": "acme-test", "labels": {"team": "ops"}}
    broker = start_broker(sources=[SOURCE, other])
    here, deleted = boot("here"), boot("deleted")
    address = eventually(lambda: broker.instance(deleted) and broker.instance(here))["internal_ip"]
    cloud.delete(deleted)
    eventually(lambda: broker.get("/v1/why", name="deleted")["instance"] is None)

    assert "was deleted" in absent(broker, "deleted")["detail"]
    assert broker.get("/v1/why", name=address)["instance"]["name"] == "here"
    client = visit(broker, broker.token)
    for typed in ("deleted", "10.9.9.9", "fe80::1", "12345678", f"unwatched/{ZONE}/web"):
        assert absent(broker, typed)["cure"] is None, typed
        assert "gcloud" not in client.get("/", params={"q": typed}).text
    hidden = text_of(client.get("/?q=here&stage=ready"))
    assert "here exists, but the other filters hide it" in hidden
    assert "gcloud" not in hidden

    fix = f"add-labels web --project acme-test --zone {ZONE} --labels team=ops"
    for typed in (f"web.{ZONE}.c.acme-test.internal", f"acme-test/{ZONE}/web"):
        assert absent(broker, typed)["cure"].endswith(fix)
    assert "add-labels" not in absent(broker, "web")["cure"]


@pytest.mark.slow
def test_gcloud_finds_and_labels_a_vm_of_the_second_project(start_broker, boot, cloud, tmp_path):
    broker = start_broker(sources=[SOURCE, {**SOURCE, "project": "acme-test"}])
    boot("web-10", labels={})
    vm = boot(project="acme-test", labels={}, attributes=working())
    shell = Shell(broker, cloud, tmp_path)

    def follow(name):
        return shell.paste(shell.paste(f"broker why {name}").stdout.partition("Next: ")[2]).stdout

    follow(follow("web-1").strip())
    PlayedMaster(broker).join(vm)
    assert broker.wait("ready", vm).status_code == 200

    cloud.relabel(vm, {})
    eventually(lambda: broker.instance(vm)["stage"] == "not_selected")
    follow(f"acme-test/{ZONE}/web-1")
    eventually(lambda: broker.instance(vm)["stage"] == "ready")
    assert cloud.describe(vm)["labels"] == LABELS


@pytest.mark.parametrize(
    "fault", [{"status": 503, "method": "getGuestAttributes"}, {"kind": "unreachable"}]
)
def test_a_zone_that_fails_is_not_healthy_and_leaves_events(broker, boot, cloud, visit, fault):
    vms = [boot("a"), boot("b"), boot("c", zone="us-east1-b")]
    eventually(lambda: all((broker.instance(vm) or {}).get("read_at") for vm in vms))
    client = visit(broker, broker.token)
    cloud.fault(zone=ZONE, **fault)
    eventually(lambda: f"Calls to Compute fail in {ZONE}." in text_of(client.get("/sources")))
    assert "Healthy" not in client.get("/sources").text
    assert "is degraded" in client.get("/").text

    cloud.clear_faults()
    eventually(lambda: "Healthy" in client.get("/sources").text)
    told = broker.events(types=["zone.failing", "zone.recovered"])
    assert [(event["type"], event["data"]["zone"]) for event in told] == [
        ("zone.failing", ZONE),
        ("zone.recovered", ZONE),
    ]
    assert f"zone.failing acme-prod {ZONE}" in text_of(client.get("/events"))


def test_proof_shows_and_an_unproven_key_is_never_advised(broker, boot, cloud, visit):
    client = visit(broker, broker.token)
    plain = boot("plain", attributes=working())
    vm = boot(metadata=GUEST | {"bootstrap-proof": "serial"}, attributes=working())
    broker.await_key(plain, "approved")
    broker.await_key(vm, "held")
    assert "The VM demands no proof" in link(broker, plain, "key_published")["detail"]
    assert "No proof" in client.get(f"/vms/{ref_of(plain)}").text
    found = link(broker, vm, "approved")
    assert "script_runner startup" in found["cure"] and "keys approve" not in found["cure"]
    for shown in (found["detail"], client.get("/review").text):
        assert "Root has written nothing to serial port 4." in shown

    cloud.fault("no_permission", method="getSerialPortOutput")
    cloud.publish(vm, KEY, key := new_key().strip())
    eventually(lambda: link(broker, vm, "approved")["cure"].startswith("broker doctor"))
    cloud.write_serial(vm, minion_key_line(vm, key))
    cloud.clear_faults()
    broker.await_key(vm, "approved")
    assert "root vouched for it" in link(broker, vm, "key_published")["detail"]
    assert ">Proven<" in client.get(f"/vms/{ref_of(vm)}").text


def test_every_reason_flag_and_stage_has_its_words():
    assert wording.REASONS.keys() == set(Reason)
    assert wording.FLAGS.keys() == wording.FLAG_MEANINGS.keys() == set(Flag)
    assert wording.STAGES.keys() >= set(Stage)
