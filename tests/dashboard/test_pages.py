"""What the pages say, read without a browser."""

import html
import re

from tests.dashboard.forms import confirm
from tests.dashboard.reading import names, ref_of, text_of
from tests.support.broker import (
    KEY,
    LABELS,
    PROJECT,
    STATUS,
    ZONE,
    eventually,
    new_key,
    on_both_databases,
)
from tests.support.master import PlayedMaster


@on_both_databases
def test_search_and_counts_follow_the_fleet(broker, boot, cloud, visit):
    client = visit(broker, broker.token)
    assert names(client) == []
    web = boot("web-1", labels={**LABELS, "role": "web"}, attributes={KEY: new_key()})
    boot("db-1", labels={**LABELS, "role": "webdb"}, group="db", template="db-v1")
    off = boot("off", guest_attributes=False)
    key = broker.await_key(web, "approved")
    eventually(lambda: names(client) == ["off", "db-1", "web-1"])

    fingerprint = key["fingerprint"]
    for words in (
        *("WEB-1", " role=web ", key["minion_id"], web.instance_id),
        *(fingerprint[:8], f"{fingerprint[:17]}…", fingerprint.replace(":", "").upper()),
        *(f"{PROJECT}/{ZONE}/web-1", f"{ZONE}/web", ref_of(web)),
    ):
        assert names(client, q=words) == ["web-1"], words
    for words in ("role=eb", "%", "web_1", "\\", "\x00", "web\x00", f"other/{ZONE}/web-1"):
        assert names(client, q=words) == [], words
    assert names(client, q="role=we") == ["db-1", "web-1"]
    assert names(client, q="ebd") == ["db-1"]
    assert names(client, q="role=*") == ["db-1", "web-1"]
    assert names(client, q="role=* db") == names(client, group="db") == ["db-1"]
    assert names(client, stage="attributes_disabled", source="", utm_source="mail") == ["off"]
    assert "gcloud compute instances add-labels absent" in client.get("/?q=absent").text
    front = text_of(client.get("/"))
    for said in ("off can't publish", "No master has reported", "db 0 of 1 ready", "0 of 3 ready"):
        assert said in front

    cloud.delete(off)
    cloud.relabel(web, {**LABELS, "role": "cache"})
    cloud.publish(web, STATUS, "ready")
    PlayedMaster(broker).join(web)
    eventually(lambda: "1 of 2 ready" in text_of(client.get("/")))
    eventually(lambda: names(client, q="role=cache") == ["web-1"])
    eventually(lambda: "Nothing needs your attention" in client.get("/").text)
    assert "1 deleted VM found" in text_of(client.get("/?q=off"))
    assert names(client, q="off") == names(client, stage="deleted") == ["off"]


@on_both_databases
def test_troubled_vms_come_first_and_are_counted(broker, boot, visit):
    boot("a-fine", age_seconds=200, attributes={KEY: new_key()})
    boot("b-keyless")
    boot("c-late", age_seconds=86_400, attributes={KEY: new_key()})
    boot("d-odd", attributes={f"big/{number}": "x" for number in range(1001)})
    for name in ("e-1", "e-2", "e-3", "e-4"):
        boot(name, attributes={STATUS: "failed: no disk"})
    client = visit(broker, broker.token)
    eventually(lambda: "4 VMs failed to start" in client.get("/").text)
    troubled = ["c-late", "d-odd", "e-1", "e-2", "e-3", "e-4"]
    eventually(lambda: names(client) == [*troubled, "b-keyless", "a-fine"])

    assert names(client, trouble="oversized") == ["d-odd"]
    assert names(client, trouble="private_key") == []
    front = text_of(client.get("/"))
    for said in (
        "1 key held for review c-late: Published late",
        "e-1, e-2, e-3 and more. e-1: no disk",
        "d-odd published more than the broker stores",
        "< 5 min median",
        "under 2 min: 2m 0 under 5 min: 5m 1 under 15 min: 15m 0",
    ):
        assert said in front


def test_long_lists_are_paged(broker, cloud, visit):
    every = [f"vm-{number:02}" for number in range(60)]
    spec = {"project": PROJECT, "zone": ZONE, "labels": LABELS}
    cloud.create_many({**spec, "name": name} for name in every)
    client = visit(broker, broker.token)
    eventually(lambda: names(client) + names(client, page=2) == every)
    assert names(client, page=9) == names(client, q="vm", page=2) == every[50:]

    newest = client.get("/events?type=instance.discovered").text
    older = client.get(html.unescape(re.search(r'href="([^"]+)">Older', newest)[1])).text
    assert sorted(re.findall(r">(vm-\d+)<", newest + older)) == every


def test_a_vm_leads_to_others_of_its_name_and_can_be_refreshed(start_broker, boot, cloud, visit):
    broker = start_broker(compute={"settled_seconds": 3600})
    old = boot(attributes={KEY: new_key()})
    broker.await_key(old, "approved")
    new = cloud.recreate(old)
    broker.await_key(old, "revoked")
    eventually(lambda: broker.instance(new))
    client = visit(broker, broker.token)
    assert f"/vms/{ref_of(old)}" in client.get(f"/vms/{PROJECT}/{ZONE}/web-1").text
    assert "Deleted" in text_of(client.get(f"/vms/{ref_of(old)}"))
    answer = client.post(f"/vms/{ref_of(new)}/refresh", follow_redirects=True)
    assert "web-1 will be read ahead of its turn" in answer.text
    assert "ahead of its turn" not in client.get("/").text


def test_a_confirmation_previews_the_action_and_waives_only_what_it_showed(broker, boot, visit):
    vm = boot(age_seconds=86_400, attributes={KEY: new_key()})
    key = f"{ref_of(vm)}/{broker.await_key(vm, 'held')['fingerprint']}"
    client = visit(broker, broker.token)
    unseen = client.post("/review/approve/confirmed", data={"key": key})
    assert "Nothing was done" in unseen.text and broker.keys(vm, "approved") == []
    confirm(client, "approve", key)

    assert "locks the minion out" in client.post("/review/ban", data={"key": key}).text
    assert "This key is not banned" in client.post("/review/unban", data={"key": key}).text
    assert [found["state"] for found in broker.keys(vm)] == ["approved"]
    confirm(client, "ban", key)
    assert "/review/unban" in client.get(f"/vms/{ref_of(vm)}").text


def test_faults_show_with_their_fixes(broker, cloud, visit):
    cloud.fault("no_permission")
    broker.http.put("/v1/masters/salt-1", json={"revision": 0, "problem": "The disk is full."})
    client = visit(broker, broker.token)
    eventually(lambda: "compute.instances.list in acme-prod" in client.get("/").text)
    for path in ("/", "/sources"):
        assert "Grant the broker's service account" in text_of(client.get(path))
        assert "The disk is full." in client.get(path).text
    assert (
        "No master has reported"
        in client.post("/masters/salt-1/forget", follow_redirects=True).text
    )


def test_bad_input_gets_a_page_that_says_what_is_wrong(broker, visit):
    client = visit(broker, broker.token)
    for answer, status, said in (
        (client.get("/?stage=asleep"), 422, "Check the stage"),
        (client.get("/", params={"q": "x" * 501}), 422, "at most 500 characters"),
        (client.get("/events?before=" + "9" * 30), 422, "Check the before"),
        (client.get("/events?source=%00"), 422, "Check the source"),
        (client.get("/vms/a/b/c"), 404, "try broker why c"),
        (client.get("/webhooks/none"), 404, "No endpoint has the id"),
        (client.post("/review/approve", data={"key": "nonsense"}), 422, "Check the key"),
        (client.post("/review/approve", follow_redirects=True), 200, "Select at least one key"),
        (client.post("/tokens", data={"name": "two words"}), 422, "Check the name"),
        (client.post("/webhooks", data={"url": "ftp://127.0.0.1/"}), 422, "http"),
    ):
        assert (answer.status_code, answer.headers["content-type"][:9]) == (status, "text/html")
        assert said in text_of(answer)
    assert 'value="two words"' in client.post("/tokens", data={"name": "two words"}).text


def test_approving_many_keys_skips_the_unproven_ones(broker, boot, visit):
    forged = boot("forged", metadata={"bootstrap-proof": "serial"}, attributes={KEY: new_key()})
    late = boot("late", age_seconds=86_400, attributes={KEY: new_key()})
    keys = [f"{ref_of(vm)}/{broker.await_key(vm, 'held')['fingerprint']}" for vm in (forged, late)]
    client = visit(broker, broker.token)
    assert "Not waived: unproven" in client.post("/review/approve", data={"key": keys}).text
    assert "Approve 1 key?" in client.post("/review/approve", data={"key": keys[0]}).text


def test_the_events_of_a_vm_leave_out_its_namesake_in_another_zone(broker, visit, boot):
    client = visit(broker, broker.token)
    here, there = boot(), boot(zone="us-east1-b")
    eventually(lambda: broker.instance(here) and broker.instance(there))
    shown = client.get("/events", params={"vm": f"{here.project}/{here.zone}/{here.name}"}).text
    assert here.instance_id in shown and there.instance_id not in shown
