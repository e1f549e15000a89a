"""What operators can do to endpoints, and what tokens can see of them."""

from broker.hooks import attempts
from broker.runtime import pruning
from tests.hooks.endpoints import DATABASES, OTHER, TWO_PROJECTS, Hook, prune
from tests.support.broker import PROJECT, on_both_databases
from tests.support.receiver import LOOPBACK, answer, emit


def oldest_cursor(broker):
    with broker.open_database() as database, database.read() as db:
        return pruning.oldest_cursor(db)


@on_both_databases
def test_pause_resume_replay_and_delete(broker, start_receiver):
    receiver, witness = start_receiver(), start_receiver()
    hook, other = Hook(broker, receiver.url), Hook(broker, witness.url)
    assert hook.do("pause")["state"] == "paused"
    emit(broker, 3)
    other.until(cursor=3)
    assert (receiver.revisions, hook.view()["lag"]) == ([], 3)

    hook.do("resume")
    hook.until(cursor=3)
    hook.do("replay", after=1)
    hook.until(cursor=3)
    assert receiver.revisions == [1, 2, 3, 2, 3]

    assert broker.http.delete(hook.path).status_code == 204
    emit(broker)
    other.until(cursor=4)
    assert len(receiver.deliveries) == 5
    assert broker.http.get(hook.path).json()["code"] == "unknown_webhook"


@on_both_databases
def test_history_is_kept_for_enabled_endpoints_and_a_gap_is_refused(broker, start_receiver):
    assert oldest_cursor(broker) is None
    receiver = start_receiver(answer(204), answer(503, retry_after=600))
    hook = Hook(broker, receiver.url)
    emit(broker, 5)
    hook.until(failures=1)
    assert oldest_cursor(broker) == 1
    hook.do("pause")
    assert oldest_cursor(broker) is None

    prune(broker, 3)
    for refusal in (hook.do("resume", 410), *(hook.do("replay", 410, after=n) for n in (2, 6))):
        assert (refusal["code"], refusal["oldest"], refusal["revision"]) == ("history_gone", 3, 5)
    hook.until(state="paused", cursor=1)

    assert hook.do("replay", after=3)["state"] == "paused"
    hook.do("resume")
    hook.until(cursor=5)
    assert receiver.revisions == [1, 2, 4, 5]


def test_a_test_is_signed_and_logged_and_changes_nothing(broker, start_receiver):
    receiver = start_receiver(answer(410))
    hook = Hook(broker, receiver.url, types=["key.approved"])
    before = hook.view()
    failed, passed = hook.do("test"), hook.do("test")
    assert [(a["ok"], a["status"]) for a in (failed, passed)] == [(False, 410), (True, 204)]
    assert hook.attempts() == [passed, failed]
    event = receiver.deliveries[1].verify(hook.secret)
    assert (event["id"], event["type"]) == (passed["event_id"], "webhook.test")
    assert hook.view() == before


@on_both_databases
def test_the_attempt_log_is_bounded(broker, receiver, monkeypatch):
    monkeypatch.setattr(attempts, "KEPT", 5)
    hook = Hook(broker, receiver.url)
    emit(broker, 12)
    hook.until(cursor=12)
    assert [attempt["revision"] for attempt in hook.attempts()] == [12, 11, 10, 9, 8]


def test_credentials_in_a_url_are_sent_and_never_shown(broker, receiver):
    hook = Hook(broker, " " + receiver.url.replace("//", "//ops:hunter%402@") + "?key=hunter2\r\n")
    hook.do("test")
    [delivery] = receiver.deliveries
    assert delivery.path == "/hook?key=hunter2"
    assert delivery.headers["authorization"] == "Basic b3BzOmh1bnRlckAy"  # ops:hunter@2
    assert delivery.headers["host"] == f"127.0.0.1:{receiver.port}"
    assert hook.view()["url"] == f"http://***@127.0.0.1:{receiver.port}/hook?***"
    for path in ("/v1/webhooks", hook.path, f"{hook.path}/attempts", "/metrics"):
        shown = broker.http.get(path).text
        assert "hunter" not in shown
        assert "whsec_" not in shown


def test_the_list_is_filtered_by_what_an_endpoint_gets(start_broker, receiver):
    broker = start_broker(webhooks=LOOPBACK, sources=[*TWO_PROJECTS, DATABASES])
    whole = Hook(broker, receiver.url)
    held = Hook(broker, receiver.url, types=["key.held"], projects=[OTHER])
    databases = Hook(broker, receiver.url, sources=["databases"])

    def listed(**query):
        return [hook["id"] for hook in broker.get("/v1/webhooks", **query)["webhooks"]]

    assert listed() == listed(type="key.held") == [whole.id, held.id, databases.id]
    assert listed(type="key.approved") == listed(source="databases") == [whole.id, databases.id]
    assert listed(source=OTHER) == [whole.id, held.id]


def test_a_limited_token_has_only_its_projects_endpoints_and_events(start_broker, start_receiver):
    broker = start_broker(webhooks=LOOPBACK, sources=TWO_PROJECTS)
    limited = broker.client(broker.create_token("tester", "admin", projects=[OTHER]))
    receiver = start_receiver()
    whole, own = Hook(broker, start_receiver().url), Hook(broker, receiver.url, limited)
    emit(broker)
    [theirs] = emit(broker, project=OTHER)
    own.until(cursor=theirs)
    assert receiver.revisions == [theirs]

    assert [hook["id"] for hook in limited.get("/v1/webhooks").json()["webhooks"]] == [own.id]
    refused = [
        limited.get(whole.path),
        limited.get(f"{whole.path}/attempts"),
        limited.delete(whole.path),
        limited.post(f"{whole.path}/replay", json={"after": 0}),
        *(limited.post(f"{whole.path}/{act}") for act in ("pause", "resume", "rotate", "test")),
        limited.post("/v1/webhooks", json={"url": receiver.url, "projects": [PROJECT]}),
        limited.post("/v1/webhooks", json={"url": receiver.url, "sources": [PROJECT]}),
    ]
    assert [response.status_code for response in refused] == [404] * 10


def test_every_route_needs_the_admin_scope(broker, receiver):
    hook = Hook(broker, receiver.url)
    approver = broker.client(broker.create_token("operator", "approve"))
    statuses = [
        approver.request(method, path.replace("{endpoint}", hook.id)).status_code
        for path, methods in broker.get("/openapi.json")["paths"].items()
        if path.startswith("/v1/webhooks")
        for method in methods
    ]
    assert statuses == [403] * 10


def test_bad_input_is_refused_and_stores_nothing(broker, receiver):
    hook, *_ = [Hook(broker, receiver.url) for _ in range(200)]
    for fields, code in [
        ({"types": ["key.aproved"]}, "invalid_request"),
        ({"type": "key.approved"}, "invalid_request"),
        ({"description": "a\x00b"}, "invalid_request"),
        ({"sources": ["nowhere"]}, "unknown_source"),
        ({"projects": ["nowhere"]}, "unknown_project"),
        ({}, "too_many_endpoints"),
    ]:
        refusal = broker.http.post("/v1/webhooks", json={"url": receiver.url, **fields})
        assert refusal.json()["code"] == code
    assert hook.do("replay", 422, after=-1)["code"] == "invalid_request"
    assert len(broker.get("/v1/webhooks")["webhooks"]) == 200
