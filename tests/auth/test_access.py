import time

import pytest

from broker.auth import tokens
from tests.support.broker import (
    KEY,
    PROJECT,
    SOURCE,
    ZONE,
    eventually,
    new_key,
    on_both_databases,
    path_of,
)

pytestmark = on_both_databases

AUDIENCE = "https://broker.example.com"
IAP_AUDIENCE = "/projects/1/global/backendServices/2"


def test_each_scope_includes_those_before_it(broker, boot):
    vm = boot(attributes={KEY: new_key()})
    key = {"fingerprint": broker.await_key(vm, "approved")["fingerprint"]}
    for allowed, scope in enumerate(["read", "salt", "approve", "admin"], start=1):
        http = broker.client(broker.create_token(scope, scope))
        answers = [
            http.get(path_of(vm)),
            http.put("/v1/masters/salt-1", json={"revision": 0}),
            http.post(f"{path_of(vm)}/key/approve", json=key),
            http.get("/v1/tokens"),
        ]
        assert [answer.status_code == 403 for answer in answers] == [n >= allowed for n in range(4)]


def test_only_the_probes_and_the_reference_are_open(broker):
    stranger = broker.client("bbt_wrong")
    for path, methods in stranger.get("/openapi.json").json()["paths"].items():
        for method in methods:
            status = stranger.request(method, path.replace("{", "").replace("}", "")).status_code
            assert status == (200 if path in ("/healthz", "/readyz") else 401), path


def test_a_revoked_or_expired_token_fails_even_after_it_has_worked(broker, boot):
    vm = boot(status="TERMINATED")
    eventually(lambda: (broker.instance(vm) or {}).get("read_at"))
    made = broker.http.post("/v1/tokens", json={"name": "ci", "scope": "read"}).json()["token"]
    brief = broker.client(broker.create_token("brief", "read", expires_in_seconds=1))
    eventually(lambda: brief.get(path_of(vm)).status_code == 401)

    http = broker.client(made)
    assert [http.get(path_of(vm)).status_code for _ in range(2)] == [200, 200]
    with broker.open_database() as database, database.write() as tx:
        tokens.revoke(tx, tokens.OWNER, "ci")
    time.sleep(1)
    assert http.get(path_of(vm)).status_code == 401
    listed = broker.http.get("/v1/tokens")
    assert [t["name"] for t in listed.json()["tokens"] if t["revoked_at"]] == ["ci"]
    assert made not in listed.text


def test_a_token_for_one_project_sees_nothing_of_another(start_broker, boot):
    broker = start_broker(sources=[SOURCE, {**SOURCE, "project": "hidden"}])
    secret = boot("secret", project="hidden", attributes={KEY: (text := new_key())})
    key = broker.await_key(secret, "approved")
    conflict = {"minion_id": key["minion_id"], "detail": "hidden"}
    broker.http.put(
        "/v1/masters/all", json={"revision": 0, "conflicts": [conflict], "unknown": ["hidden"]}
    )
    broker.instance(secret)
    http = broker.client(broker.create_token("narrow", "admin", projects=[PROJECT]))

    for path in (
        "instances",
        "keys?state=all",
        "events",
        "sources",
        "masters",
        "tokens",
        "why?name=secret",
    ):
        answer = http.get(f"/v1/{path}")
        assert (answer.status_code, "hidden" in answer.text) == (200, False), path
    adoption = {"keys": [{"minion_id": "mine", "public_key": text}], "confirm": True}
    assert "hidden" not in http.post("/v1/adoptions", json=adoption).text
    refused = [
        http.get(path_of(secret)),
        http.get(f"{path_of(secret)}/attributes/{KEY}"),
        http.get(f"{path_of(secret)}/why"),
        http.get("/v1/keys?source=hidden"),
        http.get("/v1/wait?for=key&project=hidden&count=1"),
        http.post(f"{path_of(secret)}/key/reject", json={"fingerprint": key["fingerprint"]}),
        http.post("/v1/refresh", json={"project": "hidden", "zone": ZONE, "name": "secret"}),
        http.delete("/v1/masters/all"),
    ]
    assert {answer.status_code for answer in refused} == {404}
    wider = {"name": "wider", "scope": "read", "projects": ["hidden"]}
    assert http.post("/v1/tokens", json=wider).status_code == 403
    child = http.post("/v1/tokens", json={"name": "child", "scope": "read"}).json()["token"]
    assert broker.client(child).get("/v1/instances").json()["instances"] == []


@pytest.fixture
def trusting_google(start_broker, cloud):
    return start_broker(
        google={
            "audience": AUDIENCE,
            "iap_audience": IAP_AUDIENCE,
            "certs_url": f"{cloud.url}/oauth2/v1/certs",
            "iap_certs_url": f"{cloud.url}/iap/verify/public_key",
            "callers": [{"email": "Master@example.com", "scope": "salt"}],
        }
    )


def test_a_google_id_token_gets_exactly_its_scope(trusting_google, cloud):
    def http(**claims):
        good = {"aud": AUDIENCE, "email": "master@example.com", "email_verified": True}
        return trusting_google.client(cloud.id_token(**good | claims))

    assert http().put("/v1/masters/salt-1", json={"revision": 0}).status_code == 204
    assert http().post("/v1/keys/approve", json={"keys": []}).status_code == 403
    assert http(email="other@example.com").get("/v1/keys").json()["code"] == "unknown_caller"
    past = int(time.time()) - 600
    for claims in ({"exp": past}, {"aud": "other"}, {"iss": "other"}, {"email_verified": False}):
        assert http(**claims).get("/v1/keys").status_code == 401, claims
    head, body, _ = http().headers["authorization"].split()[1].split(".")
    for forged in (f"{head}.{body}.AAAA", f"eyJhbGciOiJub25lIn0.{body}.", "a.b.c", "W10.W10.W10"):
        assert trusting_google.client(forged).get("/v1/keys").status_code == 401


def test_a_proxy_assertion_counts_but_not_for_another_sites_request(trusting_google, cloud):
    def put(assertion, **headers):
        http = trusting_google.client("none")
        http.headers = {"x-goog-iap-jwt-assertion": assertion, **headers}
        return http.put("/v1/masters/salt-1", json={"revision": 0}).status_code

    claims = {"aud": IAP_AUDIENCE, "email": "master@example.com"}
    assert put(cloud.iap_assertion(**claims)) == 204
    assert put(cloud.iap_assertion(**claims), origin="https://other.example") == 403
    assert put(cloud.iap_assertion(**claims | {"aud": AUDIENCE})) == 401
    assert put(cloud.id_token(**claims)) == 401


def test_a_token_for_one_project_cannot_reach_into_another_through_a_key(start_broker, boot):
    broker = start_broker(sources=[SOURCE, {"project": "test", "labels": SOURCE["labels"]}])
    text = new_key()
    original = boot(attributes={KEY: text}, age_seconds=9999)
    key = broker.await_key(original, "held")
    copy = boot(project="test", attributes={KEY: text})
    broker.await_key(copy, "held")
    http = broker.client(broker.create_token("tester", "approve", projects=["test"]))
    named = {"fingerprint": key["fingerprint"]}

    accepted = [{"minion_id": key["minion_id"], "public_key": text}]
    adoption = {"keys": accepted, "keep_ids": True, "confirm": True}
    assert http.post("/v1/adoptions", json=adoption).status_code == 403
    assert http.post(f"{path_of(copy)}/key/ban", json=named).json()["code"] == "ban_too_wide"
    assert http.post(f"{path_of(copy)}/key/approve", json=named).status_code == 200
    assert http.post(f"{path_of(copy)}/key/ban", json=named).json()["code"] == "ban_too_wide"
    assert http.post(f"{path_of(copy)}/key/reject", json=named).status_code == 200
    assert broker.act(original, "ban", key["fingerprint"]).status_code == 200
    assert http.post(f"{path_of(copy)}/key/unban", json=named).json()["code"] == "banned_elsewhere"


def test_a_copy_elsewhere_does_not_keep_a_token_from_banning_its_own_key(start_broker, boot):
    broker = start_broker(sources=[SOURCE, {**SOURCE, "project": "test"}])
    original = boot(attributes={KEY: (text := new_key())})
    named = {"fingerprint": broker.await_key(original, "approved")["fingerprint"]}
    broker.await_key(copy := boot(project="test", attributes={KEY: text}), "held")
    tester = broker.client(broker.create_token("tester", "approve", projects=["test"]))
    assert tester.post(f"{path_of(copy)}/key/approve", json=named).json()["code"] == "key_elsewhere"
    http = broker.client(broker.create_token("owner", "approve", projects=[PROJECT]))
    assert http.post(f"{path_of(original)}/key/ban", json=named).json()["state"] == "revoked"


def test_a_token_for_one_project_cannot_take_anothers_minion_id(start_broker, boot, cloud):
    source = {**SOURCE, "minion_id": "{name}"}
    broker = start_broker(sources=[source, {**source, "project": "test"}])
    owner = boot("db", attributes={KEY: new_key()})
    broker.await_key(owner, "approved")
    cloud.delete(owner)
    broker.await_key(owner, "revoked")
    namesake = boot("db", project="test", attributes={KEY: (text := new_key())})
    named = {"fingerprint": broker.await_key(namesake, "held")["fingerprint"]}
    approve = f"{path_of(namesake)}/key/approve"

    tester = broker.client(broker.create_token("tester", "approve", projects=["test"]))
    assert tester.post(approve, json=named).json()["code"] == "id_elsewhere"
    adoption = {"keys": [{"minion_id": "db", "public_key": text}], "confirm": True}
    assert tester.post("/v1/adoptions", json=adoption).json()["keys"][0]["outcome"] == "refused"
    assert broker.keys(namesake)[0]["reasons"] == ["other_source"]
    both = broker.client(broker.create_token("both", "approve", projects=["test", PROJECT]))
    assert both.post(approve, json=named).json()["state"] == "approved"


def test_a_master_keeps_its_name_when_its_source_is_renamed(broker):
    token = broker.create_token("master", "salt", projects=[PROJECT])
    for name in ("before", "after"):
        broker.restart(sources=[{**SOURCE, "name": name}])
        assert broker.client(token).put("/v1/masters/salt-1", json={"revision": 0}).is_success
