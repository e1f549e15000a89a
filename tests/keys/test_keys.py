"""The trust rules as users meet them. soak/histories.py plays them in every combination."""

import pytest
from sqlalchemy import update
from sqlalchemy.exc import IntegrityError

from broker import pem
from broker.store.tables import Key
from tests.support.broker import (
    KEY,
    PROJECT,
    SOURCE,
    STATUS,
    ZONE,
    eventually,
    new_key,
    on_both_databases,
    path_of,
)

pytestmark = on_both_databases

HOLDING = {**SOURCE, "service_accounts": []}


def states(broker, vm):
    return sorted(key["state"] for key in broker.keys(vm))


def test_a_changed_key_is_held_until_an_operator_approves_that_very_key(broker, boot, cloud):
    vm = boot(attributes={KEY: new_key()})
    first = broker.await_key(vm, "approved")
    assert (first["decided_by"], first["pinned"]) == (None, True)
    cloud.publish(vm, KEY, new_key())
    seen = broker.await_key(vm, "held")
    assert seen["reasons"] == ["key_changed"]
    cloud.publish(vm, KEY, swapped := new_key())
    newest = eventually(lambda: [k for k in broker.keys(vm) if k["public_key"] == swapped])[0]

    assert broker.act(vm, "approve", seen["fingerprint"]).json()["code"] == "no_such_key"
    assert broker.keys(vm, "approved") == [first]
    assert broker.act(vm, "approve", f" {newest['fingerprint'].upper()}\n").status_code == 200
    revoked, approved = broker.events()[-2:]
    assert (revoked["type"], revoked["data"]["revoked_because"]) == ("key.revoked", "replaced")
    assert (approved["type"], approved["data"]["public_key"]) == ("key.approved", swapped)
    assert approved["actor"] == approved["data"]["decided_by"] is not None


def test_nothing_short_of_deletion_revokes_a_key(broker, boot, cloud):
    vm = boot(attributes={KEY: new_key()})
    key = broker.await_key(vm, "approved")
    cloud.unpublish(vm, KEY)
    eventually(lambda: broker.instance(vm)["guest_attributes"] == {})
    cloud.stop(vm)
    vm = cloud.rename(vm, "renamed")
    cloud.relabel(vm, {})
    eventually(lambda: broker.instance(vm)["flags"] == ["left_source"])
    assert broker.keys(vm) == [{**key, "name": "renamed", "current_labels": {}}]

    cloud.delete(vm)
    assert broker.await_key(vm, "revoked")["revoked_because"] == "gone"
    assert broker.get("/v1/keys")["keys"] == []


def test_a_key_moves_with_a_renamed_source_and_outlives_a_removed_one(broker, boot):
    vm = boot(attributes={KEY: new_key()})
    key = broker.await_key(vm, "approved")
    broker.restart(sources=[{**SOURCE, "name": "renamed", "minion_id": "{name}"}])
    eventually(lambda: broker.keys(vm)[0]["source"] == "renamed")
    assert (
        broker.events()[-1]["data"].items()
        >= {
            "state": "approved",
            "minion_id": key["minion_id"],
            "decided_at": key["decided_at"],
        }.items()
    )

    broker.restart(sources=[{**SOURCE, "project": "another"}])
    eventually(lambda: broker.instance(vm)["flags"] == ["unwatched"])
    assert states(broker, vm) == ["approved"]


def test_a_hold_lifts_when_its_setting_changes(start_broker, boot):
    broker = start_broker(sources=[HOLDING])
    vm, old = (
        boot(attributes={KEY: new_key()}),
        boot("old", attributes={KEY: new_key()}, age_seconds=2000),
    )
    assert broker.await_key(vm, "held")["reasons"] == ["service_account"]
    assert broker.await_key(old, "held")["reasons"] == ["service_account", "too_late"]
    broker.restart(sources=[SOURCE])
    broker.await_key(vm, "approved")
    eventually(lambda: broker.keys(old)[0]["reasons"] == ["too_late"])


def test_a_copy_of_a_key_is_held_and_cannot_be_used_to_ban_the_original(broker, boot):
    text = new_key()
    owner = boot(attributes={KEY: text})
    fingerprint = broker.await_key(owner, "approved")["fingerprint"]
    copy = boot("copy", attributes={KEY: text})
    assert broker.await_key(copy, "held")["reasons"] == ["duplicate_key"]
    assert broker.act(copy, "ban", fingerprint).json()["code"] == "approved_elsewhere"

    assert broker.act(owner, "ban", fingerprint).json()["state"] == "revoked"
    assert broker.keys(copy)[0]["reasons"] == ["banned", "duplicate_key"]
    assert broker.act(owner, "approve", fingerprint).json()["code"] == "banned"
    assert broker.keys(owner)[0]["reasons"] == ["banned"]
    assert broker.act(copy, "unban", fingerprint).json()["reasons"] == ["duplicate_key"]
    assert [(key["state"], key["reasons"]) for key in broker.keys(owner)] == [("revoked", [])]
    assert broker.act(owner, "approve", fingerprint).json()["state"] == "approved"
    actions = [event["type"] for event in broker.events() if event["actor"]]
    assert actions == ["key.revoked", "key.banned", "key.unbanned", "key.approved"]


def test_approving_many_skips_keys_with_a_reason_that_is_not_waived(start_broker, boot):
    broker = start_broker(sources=[HOLDING])
    boot("a", attributes={KEY: new_key()})
    boot("b", attributes={KEY: new_key()}, age_seconds=2000)
    boot("c", attributes={KEY: "nonsense"})
    eventually(lambda: len(broker.keys()) == 3)
    fields = ("project", "zone", "instance_id", "fingerprint")
    named = [{field: key[field] for field in fields} for key in broker.keys()]
    body = {"keys": named, "waive": ["service_account", "invalid_key"]}
    outcomes = broker.http.post("/v1/keys/approve", json=body).json()["keys"]
    assert [outcome["code"] for outcome in outcomes] == [None, "not_waived", "invalid_key"]
    assert [key["state"] for key in broker.keys()] == ["approved", "held", "held"]


def test_adoption_approves_only_what_the_master_and_the_vm_agree_on(start_broker, boot):
    broker = start_broker(sources=[{**SOURCE, "minion_id": "{name}"}])
    same, moved, shared = new_key(), new_key(), new_key()
    published = {"same": same, "differs": new_key(), "moved": moved, "one": shared, "two": shared}
    for name, key in published.items():
        boot(name, attributes={KEY: key}, age_seconds=9999)
    eventually(lambda: len(broker.keys()) == 5)
    accepted = {
        "same": same,
        "differs": new_key(),
        "old-id": moved,
        "whose": shared,
        "none": new_key(),
    }

    def adopt(**options):
        keys = [{"minion_id": name, "public_key": key} for name, key in accepted.items()]
        found = broker.http.post("/v1/adoptions", json={"keys": keys, **options}).json()["keys"]
        return [key["outcome"] for key in found]

    assert adopt() == ["matches", "differs", "other_id", "refused", "no_vm"]
    assert broker.keys(state="approved") == []
    assert adopt(confirm=True)[:3] == ["adopted", "differs", "other_id"]
    assert adopt(confirm=True, keep_ids=True)[:4] == [
        "approved_already",
        "differs",
        "adopted",
        "refused",
    ]
    assert [key["minion_id"] for key in broker.keys(state="approved")] == ["old-id", "same"]


def test_the_stage_is_the_first_broken_link(start_broker, boot, cloud):
    broker = start_broker(sources=[HOLDING])
    assert broker.get("/v1/why", name="web-1")["stage"] == "not_selected"
    vm = boot(guest_attributes=False)

    def await_stage(stage):
        eventually(lambda: (broker.instance(vm) or {}).get("stage") == stage)
        why = broker.get("/v1/why", name=f"web-1.{ZONE}.c.{PROJECT}.internal")
        assert why["stage"] == broker.get(f"{path_of(vm)}/why")["stage"] == stage
        assert len(broker.get("/v1/instances", stage=stage)["instances"]) == 1
        return next((link for link in why["links"] if not link["ok"]), None)

    def report(**said):
        body = {"revision": broker.get("/v1/keys")["revision"], **said}
        assert broker.http.put("/v1/masters/salt-1", json=body).status_code == 204
        return broker.get("/v1/masters")["masters"][0]

    assert "enable-guest-attributes=TRUE" in await_stage("attributes_disabled")["cure"]
    cloud.set_metadata(vm, {"enable-guest-attributes": "Yes"})
    await_stage("no_key")
    cloud.publish(vm, KEY, key := new_key())
    fingerprint = pem.parse(key).fingerprint
    assert await_stage("not_approved")["cure"].endswith(f"web-1 --fingerprint {fingerprint}")
    minion_id = broker.act(vm, "approve", fingerprint).json()["minion_id"]
    assert "Is the engine loaded?" in await_stage("not_installed")["detail"]
    assert report(revision=0)["lag"] == 1
    assert report()["lag"] == 0
    await_stage("not_ready")
    report(conflicts=[{"minion_id": minion_id, "detail": "Another key is accepted."}])
    assert await_stage("not_installed")["detail"] == "On salt-1: Another key is accepted."
    report()
    cloud.publish(vm, STATUS, "failed: no disk")
    assert "no disk" in await_stage("failed")["detail"]
    cloud.publish(vm, STATUS, "ready")
    cloud.publish(vm, "salt/minion-id", "web-1")
    assert await_stage("ready") is None
    eventually(
        lambda: "its minion id is web-1," in str(broker.get(f"{path_of(vm)}/why")["warnings"])
    )


def test_the_database_itself_refuses_two_approved_keys_for_one_id(broker, boot):
    for name in "ab":
        broker.await_key(boot(name, attributes={KEY: new_key()}), "approved")
    with pytest.raises(IntegrityError), broker.open_database() as database, database.write() as tx:
        tx.session.execute(update(Key).values(minion_id="same"))


def test_pages_of_keys_can_end_between_the_keys_of_one_vm(broker, boot, cloud):
    for name in "ab":
        vm = boot(name, attributes={KEY: new_key()})
        broker.await_key(vm, "approved")
        cloud.publish(vm, KEY, new_key())
        broker.await_key(vm, "held")
    pages = [broker.get("/v1/keys", state="all", limit=1)]
    while pages[-1]["next"]:
        pages.append(broker.get("/v1/keys", state="all", limit=1, cursor=pages[-1]["next"]))
    assert [page["keys"] for page in pages] == [[key] for key in broker.keys()]
