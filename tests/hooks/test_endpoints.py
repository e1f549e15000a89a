"""What operators can do to endpoints, and what tokens can see of them."""

from sqlalchemy import insert, select

from broker.hooks import attempts
from broker.runtime import pruning
from broker.store.tables import Endpoint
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
    a, b, c = emit(broker, 3)
    other.until(cursor=c)
    assert (receiver.revisions, hook.view()["lag"]) == ([], 3)

    hook.do("resume")
    hook.until(lag=0)
    assert "getting the 2 events" in hook.do("replay", after=a)["outcome"]
    hook.until(lag=0)
    assert receiver.revisions == [a, b, c, b, c]

    assert broker.http.delete(hook.path).status_code == 204
    other.until(cursor=emit(broker)[0])
    assert len(receiver.deliveries) == 5
    assert broker.http.get(hook.path).json()["code"] == "unknown_webhook"


@on_both_databases
def test_history_is_kept_for_enabled_endpoints_and_a_gap_is_refused(broker, start_receiver):
    assert oldest_cursor(broker) is None
    receiver = start_receiver(answer(204), answer(503, retry_after=600))
    hook = Hook(broker, receiver.url)
    a, b, c, d, e = emit(broker, 5)
    hook.until(failures=1)
    assert oldest_cursor(broker) == a
    hook.do("pause")
    newest = broker.events()[-1]["revision"]
    assert oldest_cursor(broker) is None

    prune(broker, c)
    replays = (hook.do("replay", 410, after=after) for after in (b, newest + 1))
    for refusal in (hook.do("resume", 410), *replays):
        assert refusal["code"] == "history_gone"
        assert (refusal["oldest"], refusal["revision"]) == (c, newest)
    hook.until(state="paused", cursor=a)

    replayed = hook.do("replay", after=c)
    assert replayed["state"] == "paused"
    assert "nothing is sent yet. Resume it to send the 2 events" in replayed["outcome"]
    hook.do("resume")
    hook.until(lag=0)
    assert receiver.revisions == [a, b, d, e]


def test_a_test_is_signed_and_logged_and_changes_nothing(broker, start_receiver):
    receiver = start_receiver(answer(410))
    hook = Hook(broker, receiver.url, types=["key.approved"])
    before = hook.until(cursor=broker.events()[-1]["revision"])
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
    sent = emit(broker, 12)
    hook.until(cursor=sent[-1])
    kept = hook.attempts()
    assert [attempt["revision"] for attempt in kept] == sent[::-1][:5]
    assert hook.attempts(before=kept[1]["number"], limit=2) == kept[2:4]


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

    own.do("pause")
    emit(broker, 6)
    view = limited.get(own.path).json()
    assert (view["lag"], view["behind_since"]) == (0, None)
    assert limited.patch(own.path, json={"projects": [PROJECT]}).status_code == 404
    assert limited.patch(own.path, json={"projects": None}).json()["projects"] == [OTHER]

    assert [hook["id"] for hook in limited.get("/v1/webhooks").json()["webhooks"]] == [own.id]
    refused = [
        limited.get(whole.path),
        limited.get(f"{whole.path}/attempts"),
        limited.delete(whole.path),
        limited.patch(whole.path, json={"description": "mine"}),
        limited.post(f"{whole.path}/replay", json={"after": 0}),
        *(limited.post(f"{whole.path}/{act}") for act in ("pause", "resume", "rotate", "test")),
        limited.post("/v1/webhooks", json={"url": receiver.url, "projects": [PROJECT]}),
        limited.post("/v1/webhooks", json={"url": receiver.url, "sources": [PROJECT]}),
    ]
    assert [response.status_code for response in refused] == [404] * 11


def test_every_route_needs_the_admin_scope(broker, receiver):
    hook = Hook(broker, receiver.url)
    approver = broker.client(broker.create_token("operator", "approve"))
    statuses = [
        approver.request(method, path.replace("{endpoint}", hook.id)).status_code
        for path, methods in broker.get("/openapi.json")["paths"].items()
        if path.startswith("/v1/webhooks")
        for method in methods
    ]
    assert statuses == [403] * 11


def test_bad_input_is_refused_and_stores_nothing(broker, receiver):
    hook = Hook(broker, receiver.url)
    with broker.open_database() as database, database.write() as tx:
        row = tx.session.execute(select(Endpoint.__table__)).one()._asdict()
        copies = [{**row, "id": f"wh_{number}", "state": "paused"} for number in range(199)]
        tx.session.execute(insert(Endpoint), copies)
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


@on_both_databases
def test_an_edited_endpoint_keeps_its_place_and_its_secret(broker, start_receiver):
    old, new = start_receiver(answer(204), answer(503, retry_after=600)), start_receiver()
    hook = Hook(broker, f"{old.url}?key=hunter2", types=["key.approved"], description="CMDB")
    first, second = emit(broker, 2, "key.approved")
    [revoked] = emit(broker, 1, "key.revoked")
    emit(broker, 6)
    shown = hook.until(failures=1, lag=1)

    def edit(**fields):
        return broker.http.patch(hook.path, json=fields)

    assert edit(url=shown["url"]).json() == shown
    assert edit(url="http://127.0.0.2/").json()["code"] == "destination_refused"
    assert edit(description="lost", sources=["nowhere"]).json()["code"] == "unknown_source"
    assert hook.view() == shown

    edited = edit(url=new.url, types=["key.approved", "key.revoked"]).json()
    assert (edited["description"], edited["failures"], edited["lag"]) == ("CMDB", 0, 2)
    hook.until(lag=0)
    assert old.revisions == [first, second]
    assert [sent.verify(hook.secret)["revision"] for sent in new.deliveries] == [second, revoked]
    assert edit(types=None, description=None).json()["types"] == []
