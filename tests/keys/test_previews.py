"""Actions on many keys, their previews, and what is recorded of them. See also soak/previews.py."""

import json

import pytest
from sqlalchemy import Engine, event

from tests.support.broker import (
    KEY,
    LABELS,
    PROJECT,
    SOURCE,
    ZONE,
    eventually,
    new_key,
    on_both_databases,
    path_of,
)

LATE = {"age_seconds": 9999}
ADDRESS = ("project", "zone", "instance_id", "fingerprint")


class Previewed:
    def __init__(self, http, action, keys, waive=("too_late", "duplicate_key", "key_changed")):
        self.http, self.path = http, f"/v1/keys/{action}"
        self.body = {"keys": [{f: key[f] for f in ADDRESS} for key in keys], "waive": waive}
        self.shown = http.post(f"{self.path}/preview", json=self.body).raise_for_status().json()

    def confirm(self, **more):
        confirmation = {"confirmation": self.shown["confirmation"], **more}
        return self.http.post(self.path, json=self.body | confirmation)

    def is_refused(self):
        answer = self.confirm()
        return (answer.status_code, answer.json().get("code")) == (409, "state_changed")


def clones(broker, cloud, count, prefix="clone"):
    spec = {"project": PROJECT, "zone": ZONE, "labels": LABELS, "group": prefix, **LATE}
    spec["attributes"] = {KEY: new_key()}
    cloud.create_many([{**spec, "name": f"{prefix}-{n}"} for n in range(count)])
    eventually(lambda: len(broker.get("/v1/keys", state="held", group=prefix)["keys"]) == count)
    return broker.get("/v1/keys", state="held", group=prefix)["keys"]


@on_both_databases
def test_a_batch_is_previewed_as_a_whole_and_the_preview_is_the_result(broker, boot, cloud):
    clones(broker, cloud, 3)
    vm = boot("twice", attributes={KEY: new_key()}, **LATE)
    broker.await_key(vm, "held")
    cloud.publish(vm, KEY, new_key())
    eventually(lambda: len(broker.keys(vm)) == 2)
    keys = sorted(broker.keys(), key=lambda key: (key["name"], key["first_seen_at"]))

    batch = Previewed(broker.http, "approve", keys, ["too_late", "key_changed"])
    codes = [None, "not_waived", "not_waived", "superseded", None]
    assert [key["code"] for key in batch.shown["keys"]] == codes
    assert broker.keys(state="approved") == []
    result = batch.confirm().json()
    assert (result["keys"], result["changes"]) == (batch.shown["keys"], batch.shown["changes"])
    assert [key["name"] for key in broker.keys(state="approved")] == ["clone-0", "twice"]
    assert batch.is_refused()


@pytest.mark.parametrize("back_to_the_first", [False, True])
def test_confirming_reads_the_vm_again_and_finds_a_newer_key(
    start_broker, boot, cloud, back_to_the_first
):
    broker = start_broker(compute={"settled_seconds": 3600})
    vm = boot(attributes={KEY: (first := new_key())}, **LATE)
    held = broker.await_key(vm, "held")
    if back_to_the_first:
        broker.act(vm, "approve", held["fingerprint"])
        cloud.publish(vm, KEY, new_key())
        broker.http.post("/v1/refresh", json={"project": PROJECT, "zone": ZONE, "name": vm.name})
        held = broker.await_key(vm, "held")
    in_force = broker.keys(vm, "approved")
    approval = Previewed(broker.http, "approve", [held])
    cloud.publish(vm, KEY, first if back_to_the_first else new_key())

    assert approval.is_refused()
    assert broker.act(vm, "approve", held["fingerprint"]).json()["code"] == "superseded"
    assert broker.keys(vm, "approved") == in_force


def test_an_approval_is_not_confirmed_while_the_vm_cannot_be_read(broker, boot, cloud):
    vm = boot(attributes={KEY: new_key()}, **LATE)
    approval = Previewed(broker.http, "approve", [broker.await_key(vm, "held")])
    cloud.fault("no_permission", method="getGuestAttributes")
    answer = approval.confirm()
    assert answer.status_code == 503 and "web-1 could not be read" in answer.json()["detail"]
    assert broker.keys(vm, "approved") == []


def test_a_confirmation_never_undoes_what_another_operator_did_meanwhile(broker, boot):
    vm = boot(attributes={KEY: new_key()}, **LATE)
    key = broker.await_key(vm, "held")
    for mine, theirs, state in (
        ("reject", ["approve"], "approved"),
        ("reject", ["reject", "approve"], "approved"),
        ("approve", ["reject"], "revoked"),
    ):
        stale = Previewed(broker.http, mine, [key])
        for action in theirs:
            broker.act(vm, action, key["fingerprint"]).raise_for_status()
        assert stale.is_refused()
        assert broker.keys(vm)[0]["state"] == state


def test_a_ban_and_an_unban_name_the_other_vms_that_they_change(start_broker, boot):
    broker = start_broker(sources=[SOURCE, {**SOURCE, "project": "test"}])
    key = broker.await_key(boot(attributes={KEY: (text := new_key())}, **LATE), "held")
    Previewed(broker.http, "ban", [key]).confirm().raise_for_status()
    broker.await_key(copy := boot("copy", project="test", attributes={KEY: text}), "held")

    limited = broker.client(broker.create_token("limited", "approve", projects=[PROJECT]))
    shown = Previewed(limited, "unban", [key]).shown
    assert shown["unseen_changes"] == 1 and "copy" not in str(shown)
    unban = Previewed(broker.http, "unban", [key])
    [effect] = [change for change in unban.shown["changes"] if change["side_effect"]]
    assert (effect["project"], effect["after"]["state"]) == ("test", "approved")
    assert unban.confirm().json()["changes"] == unban.shown["changes"]
    assert broker.keys(copy, "approved")


def test_a_later_ban_of_a_batch_reaches_a_vm_that_an_earlier_one_decided(broker, boot, cloud):
    vm, shared = boot("twice", **LATE), new_key()
    for text in (shared, new_key()):
        cloud.publish(vm, KEY, text)
        own = broker.await_key(vm, "held")
        broker.act(vm, "reject", own["fingerprint"]).raise_for_status()
    copy = broker.await_key(boot("copy", attributes={KEY: shared}, **LATE), "held")

    ban = Previewed(broker.http, "ban", [own, copy])
    assert ban.confirm().json()["changes"] == ban.shown["changes"]
    assert [key["reasons"][0] for key in broker.keys(vm)] == ["banned"] * 2


def test_the_work_on_clones_grows_no_faster_than_their_number(broker, cloud):
    def statements_to_approve_and_ban(keys):
        statements = []

        def count(_, __, statement, *___):
            statements.extend([statement] if " keys" in statement else [])

        body = {"keys": [{f: key[f] for f in ADDRESS} for key in keys]}
        event.listen(Engine, "before_cursor_execute", count)
        try:
            for action, more in (
                ("approve", {"waive": ["too_late", "duplicate_key"]}),
                ("ban", {}),
            ):
                broker.http.post(f"/v1/keys/{action}", json=body | more).raise_for_status()
        finally:
            event.remove(Engine, "before_cursor_execute", count)
        return len(statements)

    few, many = clones(broker, cloud, 15, "few"), clones(broker, cloud, 60, "many")
    broker.restart(compute={**broker.settings["compute"], "settled_seconds": 3600})
    assert statements_to_approve_and_ban(many) < 6 * statements_to_approve_and_ban(few)
    assert {key["revoked_because"] for key in broker.keys()} == {"banned"}


def test_comparing_for_adoption_shows_what_adopting_would_refuse(broker, boot):
    key = broker.await_key(vm := boot(attributes={KEY: new_key()}, **LATE), "held")
    broker.act(vm, "ban", key["fingerprint"])
    accepted = [{"minion_id": key["minion_id"], "public_key": key["public_key"]}]
    [found] = broker.http.post("/v1/adoptions", json={"keys": accepted}).json()["keys"]
    assert found["outcome"] == "refused" and "banned" in found["detail"]


def test_an_action_is_on_record_with_its_actor_note_and_overruled_reasons(start_broker, boot):
    broker = start_broker(process=True)
    key = broker.await_key(vm := boot(attributes={KEY: new_key()}, **LATE), "held")
    ann = broker.client(broker.create_token("ann", "approve"))
    body = {"fingerprint": key["fingerprint"], "note": "Checked\non the console"}
    approved = ann.post(f"{path_of(vm)}/key/approve", json=body).json()
    Previewed(broker.http, "ban", [key]).confirm(note="INC-7").raise_for_status()

    approval, revocation, ban = broker.events(types=["key.approved", "key.revoked", "key.banned"])
    assert (approval["actor"], approval["note"]) == ("ann", body["note"])
    assert approval["data"]["overruled"] == ["too_late"]
    assert revocation["note"] == ban["note"] == "INC-7"
    [revoked] = broker.keys(vm, "revoked")
    assert (revoked["approved_by"], revoked["approved_at"]) == ("ann", approved["decided_at"])
    lines = [json.loads(line) for line in broker.log.read_text().splitlines()]
    [logged] = [line for line in lines if line["event"] == "key.approved"]
    assert logged.items() >= {"actor": "ann", "overruled": ["too_late"], **body}.items()
