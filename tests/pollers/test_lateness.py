"""What counts towards a key being `too_late`, and when a source shows as behind."""

import re
import time
from datetime import timedelta

import pytest

from broker.auth.tokens import OWNER
from broker.instances import outages, sources
from broker.pollers import replies
from broker.store.tables import SourceHealth
from tests.pollers.test_polling import refresh, source
from tests.support.broker import KEY, PROJECT, SOURCE, ZONE, eventually, new_key

TEN_MINUTES = [{**SOURCE, "approve_within_seconds": 600}]


def reasons(broker, vm):
    return eventually(lambda: broker.keys(vm))[0]["reasons"]


@pytest.mark.parametrize(
    ("spelt", "includes", "excludes"),
    [
        ("zones/europe-west1-c", [ZONE], ["europe-west1-b"]),
        ("regions/europe-west1", [ZONE, "europe-west1-b"], ["europe-west10-a"]),
        ("some locations", [ZONE, "us-east1-b"], []),
    ],
)
def test_an_unreachable_place_includes_its_zones(spelt, includes, excludes):
    [place] = replies.page(
        "p", b'{"unreachables":["%b"]}' % spelt.encode(), detailed=False
    ).unreachable
    assert [zone for zone in includes + excludes if place in outages.places(zone)] == includes


def test_an_outage_that_is_given_as_a_region_makes_no_key_late(start_broker, boot, cloud):
    cloud.configure(unreachable_spelling="region")
    broker = start_broker(sources=TEN_MINUTES)
    eventually(lambda: source(broker)["health"] == "ok")
    cloud.fault("unreachable", zone=ZONE)
    eventually(lambda: source(broker)["health"] == "degraded")
    vm = boot(attributes={KEY: new_key()}, age_seconds=597)
    time.sleep(4)
    cloud.clear_faults()
    assert reasons(broker, vm) == []


def test_the_time_in_which_a_source_was_renamed_makes_no_key_late(start_broker, boot):
    broker = start_broker(sources=TEN_MINUTES)
    eventually(lambda: source(broker)["health"] == "ok")
    broker.stop()
    vm = boot(attributes={KEY: new_key()}, age_seconds=597)
    time.sleep(4)
    broker.restart(sources=[{**TEN_MINUTES[0], "name": "renamed"}])
    assert reasons(broker, vm) == []


def test_a_wait_in_pending_makes_no_key_late_but_time_spent_stopped_does(broker, boot, cloud):
    queued = boot("queued", status="PENDING", age_seconds=7000)
    restarted = boot("restarted", age_seconds=7000)
    eventually(lambda: (broker.instance(restarted) or {}).get("read_at"))
    for status in ("TERMINATED", "PENDING"):
        cloud.set_status(restarted, status)
        eventually(lambda status=status: broker.instance(restarted)["status"] == status)
    eventually(lambda: broker.instance(queued))
    for vm in (queued, restarted):
        cloud.set_status(vm, "RUNNING")
        cloud.publish(vm, KEY, new_key())
    assert (reasons(broker, queued), reasons(broker, restarted)) == ([], ["too_late"])


def test_a_slow_listing_shows_as_behind_and_excuses_no_late_key(start_broker, boot, cloud):
    broker = start_broker(sources=TEN_MINUTES, compute={"list_seconds": 1})
    eventually(lambda: source(broker)["health"] == "ok")
    cloud.fault("hang", method="aggregatedList", seconds=6)
    eventually(lambda: [call for call in cloud.calls(method="aggregatedList") if not call.status])
    vm = boot(attributes={KEY: new_key()}, age_seconds=598)
    time.sleep(3)
    refresh(broker, project=PROJECT, zone=ZONE, name=vm.name)
    assert reasons(broker, vm) == ["too_late"]
    eventually(lambda: source(broker)["health"] == "behind")
    assert source(broker)["listing_seconds"] >= 6
    cloud.clear_faults()
    eventually(lambda: source(broker)["health"] == "ok")


def test_a_deletion_check_that_keeps_failing_shows_as_behind(broker, boot, cloud):
    vm = boot(attributes={KEY: new_key()})
    broker.await_key(vm, "approved")
    cloud.fault(method="get", zone=ZONE)
    cloud.delete(vm)
    eventually(lambda: source(broker)["health"] == "behind")
    [line] = re.findall(
        r"^broker_source_deletion_check_lag.*", broker.http.get("/metrics").text, re.M
    )
    assert float(line.split()[-1]) > 3
    cloud.clear_faults()
    broker.await_key(vm, "revoked")
    eventually(lambda: source(broker)["health"] == "ok")


@pytest.mark.parametrize(("ago", "health"), [(140, "behind"), (300, "stale")])
def test_a_source_is_not_stale_between_two_slow_listings(start_broker, ago, health):
    broker = start_broker(compute={"list_seconds": 10})
    eventually(lambda: source(broker)["health"] == "ok")
    broker.stop()
    with broker.open_database() as database, database.write() as tx:
        row = tx.session.get(SourceHealth, PROJECT)
        row.listed_at, row.listing_seconds = tx.now - timedelta(seconds=ago), 150
        assert sources.describe(tx, OWNER)[0]["health"] == health
