"""What becomes of keys when their sources are renamed, removed, narrowed or paused."""

from tests.support.broker import KEY, PROJECT, SOURCE, eventually, new_key, on_both_databases

DEV = {
    "project": PROJECT,
    "name": "dev",
    "labels": {"env": "dev"},
    "service_accounts": ["dev@example.com"],
}
PROD = {**DEV, "name": "prod", "labels": {"env": "prod"}, "service_accounts": ["prod@example.com"]}


def names_under(broker, source):
    return [key["name"] for key in broker.get("/v1/keys", source=source)["keys"]]


def await_flags(broker, vm, *flags):
    eventually(lambda: broker.instance(vm)["flags"] == list(flags))


@on_both_databases
def test_a_key_reaches_another_sources_masters_only_by_its_rules(start_broker, boot, cloud):
    broker = start_broker(sources=[DEV, PROD])
    vm = boot(labels=DEV["labels"], service_account="dev@example.com", attributes={KEY: new_key()})
    key = broker.await_key(vm, "approved")
    broker.restart(sources=[PROD])
    cloud.relabel(vm, PROD["labels"])
    eventually(lambda: broker.instance(vm)["source"] == "prod")
    assert names_under(broker, "prod") == []
    assert broker.keys(vm) == [{**key, "current_labels": PROD["labels"]}]
    assert broker.instance(vm)["flags"] == ["not_admitted"]
    assert key["fingerprint"] in str(broker.get("/v1/why", name=vm.name)["warnings"])

    assert broker.act(vm, "approve", key["fingerprint"]).json()["source"] == "prod"
    [_, approval] = broker.events(types="key.approved")
    assert approval["data"]["overruled"] == ["service_account"]
    assert broker.instance(vm)["flags"] == []


def test_a_renamed_source_keeps_keys_that_only_an_operator_let_in(start_broker, boot):
    broker = start_broker(sources=[PROD])
    spec = {"labels": PROD["labels"], "service_account": "odd@example.com", "age_seconds": 9999}
    vm = boot(attributes={KEY: new_key()}, **spec)
    key = broker.act(vm, "approve", broker.await_key(vm, "held")["fingerprint"]).json()
    broker.restart(sources=[{**PROD, "name": "live"}])
    eventually(lambda: names_under(broker, "live") == [vm.name])
    assert broker.keys(vm)[0]["approved_at"] == key["approved_at"]
    assert broker.instance(vm)["flags"] == []
    assert broker.events(types="key.approved")[-1]["actor"] is None


@on_both_databases
def test_renaming_a_source_gives_its_minion_ids_to_no_other(start_broker, boot, cloud):
    prod = {**SOURCE, "minion_id": "{name}"}
    others = [{**prod, "project": "test"}, {**prod, "name": "staging", "labels": {"env": "qa"}}]
    broker = start_broker(sources=[prod, *others])
    broker.await_key(owner := boot("db-1", attributes={KEY: new_key()}), "approved")
    cloud.delete(owner)
    broker.await_key(owner, "revoked")
    namesakes = [
        boot("db-1", project="test", attributes={KEY: new_key()}),
        boot("db-1", zone="europe-west1-b", labels={"env": "qa"}, attributes={KEY: new_key()}),
    ]
    for vm in namesakes:
        assert broker.await_key(vm, "held")["reasons"] == ["other_source"]

    broker.restart(sources=[{**prod, "name": "live"}, *others])
    # Once these are in, both projects have had the new settings applied.
    for project in (PROJECT, "test"):
        broker.await_key(boot(project, project=project, attributes={KEY: new_key()}), "approved")
    assert [broker.keys(vm)[0]["reasons"] for vm in namesakes] == [["other_source"]] * 2
    assert (
        broker.await_key(boot("db-1", attributes={KEY: new_key()}), "approved")["source"] == "live"
    )


def test_an_account_that_is_no_longer_listed_needs_attention(start_broker, boot):
    broker = start_broker(sources=[PROD])
    vm = boot(
        labels=PROD["labels"], service_account="prod@example.com", attributes={KEY: new_key()}
    )
    key = broker.await_key(vm, "approved")
    broker.restart(sources=[{**PROD, "service_accounts": ["new@example.com"]}])
    await_flags(broker, vm, "unlisted_account")
    assert broker.keys(vm) == [key]
    changed = broker.events(types="instance.updated")[-1]["data"]["changed"]
    assert changed == {"flags": {"from": [], "to": ["unlisted_account"]}}

    broker.act(vm, "approve", key["fingerprint"]).raise_for_status()
    assert broker.instance(vm)["flags"] == []


@on_both_databases
def test_a_pause_holds_new_keys_even_through_a_rename(start_broker, boot, cloud):
    broker = start_broker(sources=[PROD])
    spec = {"labels": PROD["labels"], "service_account": "prod@example.com"}
    broker.await_key(old := boot("old", attributes={KEY: new_key()}, **spec), "approved")
    reader = broker.client(broker.create_token("reader", "salt"))
    assert reader.post("/v1/sources/prod/pause").status_code == 403
    assert broker.http.post("/v1/sources/nowhere/pause").status_code == 404
    for _ in range(2):
        paused = broker.http.post("/v1/sources/prod/pause", json={"note": "INC-7"}).json()
    [event] = broker.events(types="source.paused")
    assert (event["actor"], event["note"]) == (paused["paused_by"], "INC-7")

    cloud.delete(old)
    broker.await_key(old, "revoked")
    new = boot("new", attributes={KEY: new_key()}, **spec)
    assert broker.await_key(new, "held")["reasons"] == ["paused"]
    broker.restart(sources=[{**PROD, "name": "live"}])
    eventually(lambda: broker.keys(new)[0]["source"] == "live")
    assert broker.keys(new)[0]["reasons"] == ["paused"]
    assert broker.get("/v1/sources")["sources"][0]["paused_at"] == paused["paused_at"]

    [change] = broker.http.post("/v1/sources/live/resume").json()["changes"]
    assert (change["name"], change["after"]["state"]) == ("new", "approved")
    assert names_under(broker, "live") == ["new"]
