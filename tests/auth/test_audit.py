"""What is on record about tokens, webhooks and refused callers, and how it is searched."""

import json
import re

import httpx

from broker.auth import refusals
from tests.hooks.endpoints import OTHER, TWO_PROJECTS, Hook
from tests.support.broker import KEY, PROJECT, eventually, new_key, on_both_databases
from tests.support.receiver import LOOPBACK


@on_both_databases
def test_changes_to_tokens_and_webhooks_are_events_for_admins_alone(start_broker, start_receiver):
    broker = start_broker(webhooks=LOOPBACK, sources=TWO_PROJECTS)
    ada = broker.client(broker.create_token("ada", "admin"))
    auditor, ordinary = start_receiver(), start_receiver()
    audit = Hook(broker, auditor.url, types=["token.created", "token.revoked"])

    new = {"name": "ci", "scope": "read", "projects": [OTHER], "note": "Ticket 1"}
    secret = ada.post("/v1/tokens", json=new).json()["token"]
    ada.request("DELETE", "/v1/tokens/ci", json={"note": "Leaked"}).raise_for_status()
    hook = Hook(broker, f"{ordinary.url}?key=hunter2", ada, note="New CMDB")
    hook.until(cursor=broker.events()[-1]["revision"])
    ada.patch(hook.path, json={"description": "CMDB"})
    ada.post(f"{hook.path}/pause", json={"note": "Night"})
    rotated = ada.post(f"{hook.path}/rotate").json()["secret"]
    ada.post(f"{hook.path}/replay", json={"after": 0})
    ada.post(f"{hook.path}/resume")
    ada.delete(hook.path)

    events = broker.events(actor="ada")
    assert [(e["data"].get("change", e["type"]), e["note"]) for e in events] == [
        ("token.created", "Ticket 1"),
        ("token.revoked", "Leaked"),
        ("created", "New CMDB"),
        ("edited", None),
        ("paused", "Night"),
        *((change, None) for change in ("rotated", "replayed", "resumed", "deleted")),
    ]
    for hidden in (secret, rotated, hook.secret, "hunter2"):
        assert hidden not in json.dumps(events)
    audit.until(lag=0)
    assert [sent.verify(audit.secret) for sent in auditor.deliveries] == events[:2]
    assert ordinary.deliveries == []

    for scope, projects, seen in [
        ("approve", None, []),
        ("admin", [PROJECT], []),
        ("admin", [OTHER], events[:2]),
    ]:
        name = f"{scope}-{len(seen)}"
        http = broker.client(broker.create_token(name, scope, projects=projects))
        assert http.get("/v1/events").json()["events"] == seen
        assert list(map(json.loads, http.get("/v1/events/export").text.splitlines())) == seen
        assert ("token.revoked</span>" in http.get("/events").text) == bool(seen)


@on_both_databases
def test_events_are_found_by_vm_actor_and_time(broker, boot, cloud):
    first, other = (boot(name, attributes={KEY: new_key()}) for name in ("web-1", "web-2"))
    key = broker.await_key(first, "approved")
    broker.act(other, "ban", broker.await_key(other, "approved")["fingerprint"])
    second = cloud.recreate(first)
    broker.await_key(first, "revoked")
    eventually(lambda: (broker.instance(second) or {}).get("read_at"))
    broker.http.post("/v1/tokens", json={"name": "web-1", "scope": "read"})
    everything = broker.events()
    middle = everything[len(everything) // 2]["timestamp"]
    admin = everything[-1]["actor"]

    def of(*vms):
        ids = [vm.instance_id for vm in vms]
        return [event for event in everything if event["data"].get("instance_id") in ids]

    assert broker.events(name="web-1") == of(first, second)
    assert broker.events(minion_id=key["minion_id"]) == of(first, second)
    assert broker.events(instance_id=first.instance_id) == of(first)
    assert broker.events(actor=admin) == [event for event in everything if event["actor"]]
    before, since = broker.events(until=middle), broker.events(since=middle)
    assert before and since[0]["timestamp"] == middle
    assert before + since == everything == broker.events(since="2020-01-01")
    assert broker.http.get("/v1/events?since=0001-01-01T00:00:00%2B05:00").status_code == 422


def test_a_token_cannot_outlast_its_maker(broker):
    brief = broker.client(broker.create_token("brief", "admin", expires_in_seconds=600))
    for lifetime, status in [(None, 403), (601, 403), (60, 201)]:
        new = {"name": "heir", "scope": "admin", "expires_in_seconds": lifetime}
        assert brief.post("/v1/tokens", json=new).status_code == status


def test_a_stale_revoke_spares_a_newer_token_of_the_name(broker):
    broker.create_token("ci", "read")
    [shown] = [token for token in broker.get("/v1/tokens")["tokens"] if token["name"] == "ci"]
    assert re.search(rf'name="token_id" value="{shown["id"]}"', broker.http.get("/tokens").text)
    assert broker.http.delete("/v1/tokens/ci", params={"id": shown["id"]}).status_code == 204
    newer = broker.client(broker.create_token("ci", "read"))

    stale = broker.http.delete("/v1/tokens/ci", params={"id": shown["id"]})
    assert stale.json()["code"] == "token_changed"
    assert broker.http.post("/tokens/ci/revoke", data={"token_id": shown["id"]}).status_code == 409
    assert newer.get("/v1/keys").status_code == 200


def test_signing_in_again_ends_the_earlier_session(broker):
    with httpx.Client(base_url=broker.url, trust_env=False, verify=False) as browser:
        earlier = browser.post("/sign-in", data={"token": broker.token}).cookies["broker_session"]
        browser.post("/sign-in", data={"token": broker.token})
        assert browser.get("/v1/keys").status_code == 200
        browser.cookies.clear()
        copied = {"cookie": f"broker_session={earlier}"}
        assert browser.get("/v1/keys", headers=copied).status_code == 401


def test_refused_credentials_are_logged_and_a_flood_is_counted(broker, caplog, monkeypatch):
    def logged(event):
        entries = (record.msg for record in caplog.records if isinstance(record.msg, dict))
        return [entry for entry in entries if entry["event"] == event]

    monkeypatch.setattr(refusals, "PERIOD_SECONDS", 1)
    stranger = broker.client("bbt_guessed")
    for _ in range(50):
        stranger.get("/v1/keys")
    stranger.post("/sign-in", data={"token": "bbt_guessed"})
    broker.client(broker.create_token("reader", "read")).get("/v1/tokens")

    def accounted_for():
        counted = sum(entry["count"] for entry in logged("more credentials refused"))
        return len(logged("credentials refused")) + counted

    eventually(lambda: accounted_for() == 52)
    lines = logged("credentials refused")
    assert len(lines) < 40
    assert {(line["client"], line["request"], line["code"]) for line in lines} == {
        ("127.0.0.1", "GET /v1/keys", "invalid_token"),
        ("127.0.0.1", "POST /sign-in", "invalid_token"),
        ("127.0.0.1", "GET /v1/tokens", "forbidden"),
    }
    assert "guessed" not in caplog.text
