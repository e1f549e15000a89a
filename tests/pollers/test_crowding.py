"""Whatever crowds the budget, deletions are noticed and real VMs are read."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.pollers.test_polling import refresh, source
from tests.support.broker import KEY, LABELS, PROJECT, ZONE, eventually, new_key

# Google's own minute, and a tenth of the default budget, so a tenth of the crowd fills it.
SCARCE = {"speed": 1, "calls_per_minute": 60, "list_seconds": 0.5, "settled_seconds": 600}


def gets(cloud, prefix):
    return [call for call in cloud.calls(method="get") if call.name.startswith(prefix)]


@pytest.mark.parametrize("crowd", ["booting", "waited for"])
def test_a_key_is_revoked_however_many_reads_are_due(start_broker, boot, cloud, crowd):
    vm = boot(attributes={KEY: new_key()})
    broker = start_broker(compute=SCARCE)
    broker.await_key(vm, "approved")
    age = 0 if crowd == "booting" else 9999
    others = cloud.create_members(PROJECT, ZONE, "crowd", "v1", 60, labels=LABELS, age_seconds=age)
    eventually(lambda: source(broker)["instances"] == 61)
    with ThreadPoolExecutor(60) as threads:
        for other in others if crowd == "waited for" else ():
            threads.submit(broker.wait, "key", other, timeout=80)
        try:
            eventually(lambda: len(cloud.calls(method="getGuestAttributes")) > 6)
            cloud.delete(vm)
            broker.await_key(vm, "revoked")
            assert len(cloud.calls(method="getGuestAttributes")) < len(others)
        finally:
            broker.stop()


def test_invented_regions_share_one_small_budget(start_broker, cloud):
    broker = start_broker(compute={"speed": 1})
    began = time.monotonic()
    for n in range(126):
        refresh(broker, project=PROJECT, zone=f"made-up{n % 63}-a", name=f"nobody-{n}")
    eventually(lambda: source(broker)["calls"].keys() - {"global"})
    assert source(broker)["calls"].keys() == {"global", "other"}
    assert 0 < len(gets(cloud, "nobody")) <= 31 + 1.5 * (time.monotonic() - began)
    assert source(broker)["health"] == "ok"


@pytest.mark.parametrize("names", ["unknown", "known"])
def test_a_minion_that_signs_in_goes_ahead_of_a_flood_of_refreshes(
    start_broker, boot, cloud, names
):
    vm = boot()
    broker = start_broker(compute=SCARCE)
    eventually(lambda: (broker.instance(vm) or {}).get("read_at"))
    flood = [f"flood-{n}" for n in range(100)]
    for name in flood if names == "known" else ():
        boot(name, age_seconds=9999)
    eventually(lambda: names == "unknown" or source(broker)["instances"] == 101)
    for name in flood:
        refresh(broker, project=PROJECT, zone=ZONE, name=name)
    cloud.publish(vm, KEY, new_key())
    since = time.time()
    refresh(broker, minion_id=broker.instance(vm)["minion_id"])
    broker.await_key(vm, "approved")
    called = [call.name for call in cloud.calls(zone=ZONE, since=since)]
    assert called.index(vm.name) < 5


def test_a_refresh_that_is_stuck_in_a_flood_does_not_put_off_a_vms_routine_read(
    start_broker, boot, cloud
):
    flood = cloud.create_members(PROJECT, ZONE, "old", "v1", 100, labels=LABELS, age_seconds=9999)
    vm = boot()
    broker = start_broker(compute=SCARCE | {"speed": 4})
    eventually(lambda: (broker.instance(vm) or {}).get("read_at"))
    for each in [*flood, vm]:
        refresh(broker, project=PROJECT, zone=ZONE, name=each.name)
    since = time.time()
    cloud.publish(vm, KEY, new_key())
    broker.await_key(vm, "approved")
    assert len(cloud.calls(method="getGuestAttributes", since=since)) < 50
