"""What /metrics shows, to whom, and the alert rules that read it."""

import math
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.hooks.endpoints import OTHER, TWO_PROJECTS, Hook
from tests.support.broker import KEY, PROJECT, STATUS, eventually, new_key, on_both_databases
from tests.support.receiver import LOOPBACK, answer
from tests.support.tools import tool

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "deploy" / "alerts.yml"
ALERT_CASES = Path(__file__).with_name("alert_cases.yml")


@pytest.fixture
def broker(start_broker):
    return start_broker(webhooks=LOOPBACK)


def scrape(http):
    """Values by name and label values, the labels being in alphabetical order."""
    families = text_string_to_metric_families(http.get("/metrics").raise_for_status().text)
    return {
        (s.name.removeprefix("broker_"), *(s.labels[k] for k in sorted(s.labels))): s.value
        for family in families
        for s in family.samples
    }


def promtool(*arguments, text=None):
    done = subprocess.run(
        [tool("promtool"), *arguments], input=text, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@on_both_databases
def test_the_figures_follow_the_fleet(broker, boot, cloud, start_receiver):
    hook = Hook(broker, start_receiver(otherwise=answer(503, retry_after=600)).url)
    web = boot("web-1", attributes={KEY: new_key()}, age_seconds=100)
    late, gone = (boot(n, attributes={KEY: new_key()}, age_seconds=9000) for n in ("old", "gone"))
    broker.await_key(web, "approved")
    broker.await_key(gone, "held")
    cloud.delete(gone)
    eventually(lambda: broker.instance(gone) is None)
    held = broker.await_key(late, "held")
    conflict = {"minion_id": broker.keys(web)[0]["minion_id"], "detail": "Taken."}
    broker.http.put("/v1/masters/salt-1", json={"revision": 0, "conflicts": [conflict]})
    hook.until(failures=1)
    eventually(lambda: scrape(broker.http).get(("compute_calls_total", PROJECT, "europe-west1")))

    seen = scrape(broker.http)
    expected = {
        ("source_health", "ok", PROJECT): 1,
        ("source_health", "failing", PROJECT): 0,
        ("instances", PROJECT, "not_approved"): 1,
        ("held_keys", PROJECT): 1,
        ("held_key_reasons", "too_late", PROJECT): 1,
        ("held_key_reasons", "banned", PROJECT): 0,
        ("compute_quota_errors_total", PROJECT, "europe-west1"): 0,
        ("master_lag_keys", "salt-1"): 1,
        ("master_conflicts", "salt-1"): 1,
        ("master_problem", "salt-1"): 0,
        ("webhook_state", "enabled", hook.id): 1,
        ("webhook_failures", hook.id): 1,
        ("webhook_lag_revisions", hook.id): sum(
            event["type"] != "webhook.changed" for event in broker.events()
        ),
    }
    assert {series: seen[series] for series in expected} == expected
    assert 0 < seen["webhook_lag_seconds", hook.id] < 100
    assert 0 <= seen["source_staleness_seconds", PROJECT] < 100

    # An operator's approval says nothing of the broker's speed.
    broker.act(late, "approve", held["fingerprint"]).raise_for_status()
    seen = scrape(broker.http)
    assert seen["held_keys", PROJECT] == 0
    assert 100 <= seen["creation_to_approval_seconds", "0.99", PROJECT] < 200

    text = broker.http.get("/metrics").text
    promtool("check", "metrics", text=text)
    assert "web-1" not in text
    served = set(re.findall(r"^broker_\w+", text, re.MULTILINE))
    assert set(re.findall(r"broker_\w+", ALERTS.read_text())) <= served
    assert set(re.findall(r"broker_\w+", (ROOT / "docs/monitoring.md").read_text())) == served


def test_quota_errors_are_counted(broker, boot, cloud):
    cloud.fault("quota", method="getGuestAttributes")
    boot()
    series = ("compute_quota_errors_total", PROJECT, "europe-west1")
    eventually(lambda: scrape(broker.http).get(series))


def test_a_source_that_was_never_listed_is_infinitely_stale(start_broker, cloud):
    cloud.fault("no_permission", method="aggregatedList")
    broker = start_broker()
    eventually(lambda: scrape(broker.http)["source_health", "failing", PROJECT])
    assert scrape(broker.http)["source_staleness_seconds", PROJECT] == math.inf


def test_open_waits_are_counted(broker, boot, cloud):
    vm = boot()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(broker.wait, "ready", vm)
        eventually(lambda: scrape(broker.http)["open_waits",] == 1)
        cloud.publish(vm, STATUS, "ready")
        assert waiting.result().status_code == 200
    eventually(lambda: scrape(broker.http)["open_waits",] == 0)


def test_a_token_is_needed_and_sees_only_its_projects(start_broker, boot, receiver):
    broker = start_broker(webhooks=LOOPBACK, sources=TWO_PROJECTS)
    whole, own = Hook(broker, receiver.url), Hook(broker, receiver.url, projects=[OTHER])
    broker.await_key(boot(attributes={KEY: new_key()}), "approved")
    broker.http.put("/v1/masters/salt-1", json={"revision": 0, "sources": [PROJECT]})
    eventually(lambda: ("compute_calls_total", PROJECT, "global") in scrape(broker.http))

    assert httpx.get(f"{broker.url}/metrics", trust_env=False).status_code == 401
    limited = broker.client(broker.create_token("prometheus", "read", projects=[OTHER]))
    everything, theirs = broker.http.get("/metrics").text, limited.get("/metrics").text
    assert OTHER in theirs
    assert own.id in theirs
    for hidden in (PROJECT, whole.id, "salt-1", "open_waits"):
        assert hidden in everything
        assert hidden not in theirs


@pytest.mark.parametrize("backend", ["postgresql"])
def test_a_replica_that_polls_nothing_shows_the_pollers_figures(start_broker, boot):
    replicas = [start_broker(), start_broker()]
    replicas[0].await_key(boot(attributes={KEY: new_key()}), "approved")
    for replica in replicas:
        calls = ("compute_calls_total", PROJECT, "europe-west1")
        eventually(lambda: scrape(replica.http).get(calls))  # noqa: B023
    approval = ("creation_to_approval_seconds", "0.5", PROJECT)
    assert scrape(replicas[0].http)[approval] == scrape(replicas[1].http)[approval]


def test_every_alert_fires_on_its_fault_and_not_on_a_healthy_broker():
    promtool("check", "rules", "--lint-fatal", ALERTS)
    promtool("test", "rules", ALERT_CASES)
    [group] = yaml.safe_load(ALERTS.read_text())["groups"]
    names = {rule["alert"] for rule in group["rules"]}
    assert set(re.findall(r"Broker[A-Z]\w+", ALERT_CASES.read_text())) == names
    assert set(re.findall(r"Broker[A-Z]\w+", (ROOT / "docs/monitoring.md").read_text())) == names
