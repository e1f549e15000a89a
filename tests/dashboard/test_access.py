"""Signing in, and what a session may see and do."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from broker.auth import sessions, tokens
from tests.dashboard.forms import confirm
from tests.support.broker import KEY, SOURCE, STATUS, eventually, new_key, on_both_databases

PAGES = ("/", "/review", "/incident", "/sources", "/events", "/webhooks", "/tokens")
WEBHOOK_ACTIONS = ("edit", "test", "replay", "pause", "resume", "rotate", "delete")


def test_pages_ask_a_stranger_to_sign_in_and_then_lead_back(broker, visit):
    client = visit(broker)
    for path in PAGES:
        assert client.get(path).headers["location"].startswith("/sign-in")
    assert client.get("/?q=web").headers["location"] == "/sign-in?then=%2F%3Fq%3Dweb"
    refused = client.post("/sign-in", data={"token": "bbt_wrong"})
    assert "unknown, expired or revoked" in refused.text
    assert not client.cookies

    for then, reached in (
        ("/?q=web", "/?q=web"),
        ("//other.example", "/"),
        ("/\\other.example", "/"),
        ("/\t/other.example", "/"),
        ("https://other.example", "/"),
    ):
        answer = client.post("/sign-in", data={"token": f" {broker.token}\r\n", "then": then})
        assert answer.headers["location"] == reached


def test_the_cookie_is_guarded_and_holds_no_token(broker, visit):
    def cookie(origin):
        headers = {"origin": broker.url.replace("http", origin)}
        answer = visit(broker).post("/sign-in", data={"token": broker.token}, headers=headers)
        return answer.headers["set-cookie"]

    plain = cookie("http")
    assert {"HttpOnly", "SameSite=lax"} <= set(plain.split("; "))
    assert broker.token not in plain
    assert tokens.digest(broker.token) not in plain
    assert "Secure" not in plain.split("; ")
    assert "Secure" in cookie("https").split("; ")
    policy = visit(broker, broker.token).get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe-" not in policy


@pytest.mark.parametrize("backend", ["postgresql"])
def test_a_session_works_on_any_replica_until_its_token_is_revoked(start_broker, visit):
    first, second = start_broker(), start_broker()
    client = visit(first, first.create_token("ada", "read"))
    assert client.get(f"{second.url}/").status_code == 200
    assert client.get(f"{second.url}/v1/keys").status_code == 200
    first.http.delete("/v1/tokens/ada")
    eventually(lambda: client.get(f"{second.url}/").status_code == 303)
    assert client.get("/v1/keys").status_code == 401


def test_signing_out_ends_the_session_for_any_copy_of_the_cookie(broker, visit):
    client, copy = visit(broker, broker.token), visit(broker)
    copy.cookies = dict(client.cookies)
    assert copy.get("/").status_code == 200
    client.post("/sign-out")
    assert copy.get("/").status_code == 303


def test_a_link_signs_in_once_and_sessions_and_links_expire(broker, visit):
    with broker.open_database() as database:
        with database.write() as tx:
            link = sessions.one_time_link(tx, broker.token)
        database.clock = lambda: datetime.now(UTC) - timedelta(hours=13)
        with database.write() as tx:
            old_link = sessions.one_time_link(tx, broker.token)
            old_session = sessions.begin(tx, tokens.digest(broker.token))
    for secret in (old_session, link.partition("=")[2]):
        cookie = {"cookie": f"broker_session={secret}"}
        assert visit(broker).get("/", headers=cookie).status_code == 303
    assert visit(broker).get(old_link).status_code == 403
    assert visit(broker).get(link, follow_redirects=True).url.path == "/"
    assert "was used or has expired" in visit(broker).get(link).text


def test_identity_aware_proxy_needs_no_sign_in(start_broker, cloud, visit):
    google = {
        "iap_audience": "/projects/1/apps/broker",
        "iap_certs_url": f"{cloud.url}/iap/verify/public_key",
        "callers": [{"email": "ops@example.com", "scope": "read"}],
    }
    assertion = cloud.iap_assertion(aud=google["iap_audience"], email="ops@example.com")
    client = visit(start_broker(google=google))
    page = client.get("/", headers={"x-goog-iap-jwt-assertion": assertion}).text
    assert "ops@example.com" in page
    assert "Sign out" not in page


def test_another_sites_forms_are_refused(broker, visit):
    client = visit(broker, broker.token)
    form = {"name": "new", "scope": "admin", "token": broker.token}
    for headers in ({"origin": "https://other.example"}, {"sec-fetch-site": "same-site"}):
        for path in ("/tokens", "/sign-in", "/sign-out"):
            assert client.post(path, data=form, headers=headers).status_code == 403
        assert client.post("/v1/tokens", json=form, headers=headers).status_code == 403
    assert len(broker.get("/v1/tokens")["tokens"]) == 1


def test_a_scope_holds_on_every_form(broker, boot, visit):
    vm = boot(age_seconds=86_400, attributes={KEY: new_key()})
    held = broker.await_key(vm, "held")
    form = {"key": f"{vm.project}/{vm.zone}/{vm.instance_id}/{held['fingerprint']}"}
    reader = visit(broker, broker.create_token("reader", "salt"))
    assert "formaction" not in reader.get("/review").text
    for path in ("/review/approve", "/review/approve/confirmed", f"/sources/{vm.project}/pause"):
        assert reader.post(path, data=form).status_code == 403

    approver = visit(broker, broker.create_token("approver", "approve"))
    for path in ("/tokens", "/webhooks", "/webhooks/a"):
        assert approver.get(path).status_code == 403
    actions = (f"/webhooks/a/{action}" for action in WEBHOOK_ACTIONS)
    for path in ("/tokens", "/tokens/reader/revoke", "/masters/a/forget", "/webhooks", *actions):
        assert approver.post(path).status_code == 403
    assert confirm(approver, "approve", form["key"]).status_code == 303
    assert broker.keys(vm, "approved")[0]["decided_by"] == "approver"


@on_both_databases
def test_a_limited_token_sees_nothing_of_other_projects(start_broker, boot, visit):
    broker = start_broker(sources=[SOURCE, {**SOURCE, "project": "hidden-project"}])
    mine = boot("mine")
    secret = {"project": "hidden-project", "group": "hidden-group", "template": "hidden-v1"}
    late = boot("hidden-late", age_seconds=86_400, attributes={KEY: new_key()}, **secret)
    failed = boot("hidden-failed", attributes={STATUS: "failed: hidden"}, **secret)
    fingerprint = broker.await_key(late, "held")["fingerprint"]
    eventually(lambda: broker.instance(mine) and broker.instance(failed))
    broker.http.put("/v1/masters/hidden", json={"revision": 0, "sources": ["hidden-project"]})
    assert "hidden-late" in visit(broker, broker.token).get("/").text

    client = visit(broker, broker.create_token("limited", "admin", projects=[mine.project]))
    for path in (
        *PAGES,
        "/incident?label=salt=*",
        "/?stage=failed",
        "/?q=salt",
        f"/?q={fingerprint}",
        "/?q=nobody",
    ):
        answer = client.get(path)
        assert answer.status_code == 200
        assert not re.search(r'(?<![-"])hidden|"hidden-|class="badge"', answer.text), path
    assert "1 VM in 1 source" in client.get("/").text
    ref = f"{late.project}/{late.zone}/{late.instance_id}"
    assert "No events" in client.get("/events", params={"vm": ref}).text
    assert client.get(f"/vms/{ref}").status_code == 404
    assert client.post(f"/vms/{ref}/refresh").status_code == 404
    form = {"key": f"{ref}/{fingerprint}"}
    assert client.post("/review/approve", data=form).status_code == 404
    assert late.name not in client.post("/review/approve/confirmed", data=form).text
    assert broker.keys(late, "approved") == []
