"""A project stays watched for deletions while it has approved keys."""

import subprocess
from datetime import timedelta

import pytest

from broker.store.tables import SourceHealth
from tests.pollers.test_polling import let_listings_pass
from tests.support.broker import (
    COMMAND,
    KEY,
    PROJECT,
    SOURCE,
    eventually,
    new_key,
    on_both_databases,
)

ELSEWHERE = [{**SOURCE, "project": "acme-test"}]


def removed(broker):
    return broker.get("/v1/sources")["removed_projects"]


@on_both_databases
@pytest.mark.parametrize("name", ["other", PROJECT], ids=["its name too", "its name is reused"])
def test_a_deleted_vms_key_is_revoked_after_its_projects_only_source_is_removed(
    broker, boot, cloud, name
):
    first, second = (boot(each, attributes={KEY: new_key()}) for each in ("first", "second"))
    eventually(lambda: len(broker.keys(state="approved")) == 2)
    broker.restart(sources=[{**ELSEWHERE[0], "name": name}])
    eventually(lambda: broker.instance(first)["flags"] == ["unwatched"])
    stranger = boot("stranger", attributes={KEY: new_key()})

    cloud.delete(first)
    assert broker.await_key(first, "revoked")["revoked_because"] == "gone"
    [project] = eventually(lambda: [each for each in removed(broker) if each["health"] == "ok"])
    assert (project["project"], project["instances"]) == (PROJECT, 1)
    assert broker.keys(second, "approved")

    cloud.delete(second)
    broker.await_key(second, "revoked")
    assert removed(broker) == []
    assert [call for call in cloud.calls(method="get") if call.name == stranger.name] == []
    assert broker.instance(stranger) is None


def test_the_dashboard_shows_one_whose_listings_have_stopped(broker, boot, cloud):
    broker.await_key(boot(attributes={KEY: new_key()}), "approved")
    broker.stop()
    with broker.open_database() as database, database.write() as tx:
        tx.session.get(SourceHealth, PROJECT).listed_at -= timedelta(hours=1)
    cloud.fault("hang", project=PROJECT)
    broker.restart(sources=ELSEWHERE)
    eventually(lambda: [each for each in removed(broker) if each["health"] == "stale"])
    assert "Listings have stopped" in broker.http.get("/sources").text


def test_one_that_cannot_be_listed_needs_attention_until_its_keys_are_revoked(broker, boot, cloud):
    vm = boot(attributes={KEY: new_key()})
    key = broker.await_key(vm, "approved")
    broker.stop()
    cloud.fault("no_permission", project=PROJECT)
    broker.restart(sources=ELSEWHERE)

    [fault] = eventually(lambda: [f for each in removed(broker) for f in each["faults"]])
    assert "compute.instances.list" in fault["detail"]
    assert "broker keys revoke" in fault["detail"]
    failing = 'broker_source_health{health="failing",source="acme-prod (removed)"} 1.0'
    assert failing in broker.http.get("/metrics").text
    variables = {"BROKER_URL": broker.url, "BROKER_TOKEN": broker.token}
    shown = subprocess.run([COMMAND, "sources"], env=variables, capture_output=True, text=True)
    assert "acme-prod (removed): Required" in shown.stdout + shown.stderr
    browser = broker.client(broker.token)
    assert browser.post("/sign-in", data={"token": broker.token}).status_code == 303
    assert "The source acme-prod (removed) is failing" in browser.get("/").text
    assert "broker keys revoke" in browser.get("/sources").text
    limited = broker.client(broker.create_token("test", "read", projects=["acme-test"]))
    assert PROJECT not in limited.get("/v1/sources").text + limited.get("/metrics").text

    broker.act(vm, "reject", key["fingerprint"]).raise_for_status()
    assert removed(broker) == []

    def is_left_alone():
        before = len(cloud.calls(project=PROJECT))
        let_listings_pass(cloud, 8)
        return len(cloud.calls(project=PROJECT)) == before

    eventually(is_left_alone)
