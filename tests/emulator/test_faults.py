"""Faults, quotas, latency and the log of calls."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest

from broker.emulator import gate

GET = "zones/europe-west1-c/instances/web-1"
READ = GET + "/getGuestAttributes"
ALL = "aggregated/instances"


def arrived(cloud, vm, count=1):
    while len(calls := cloud.calls(project=vm.project)) < count:
        time.sleep(0.01)
    return calls


def test_a_fault_strikes_only_what_it_names_and_only_so_often(api, cloud, vm):
    cloud.create(vm.project, vm.zone, "web-2")
    cloud.fault(project="another")
    cloud.fault(status=500, reason="internalError", name="web-1", method="get", times=2)
    assert api(ALL).status_code == api(GET.replace("web-1", "web-2")).status_code == 200
    assert api(GET).json()["error"]["errors"][0]["reason"] == "internalError"
    by_id = GET.replace("web-1", vm.instance_id)
    assert [api(by_id).status_code for _ in range(2)] == [500, 200]


def test_one_fault_is_cleared_and_another_stays(api, cloud, vm):
    first = cloud.fault(status=500)
    cloud.fault(status=502)
    cloud.clear_faults(first)
    assert api(GET).status_code == 502


def test_refusals_are_worded_as_googles(api, cloud, vm):
    cloud.fault("org_policy")
    assert api(GET).status_code == 200
    error = api(READ).json()["error"]
    assert error["code"] == 412
    assert "constraints/compute.disableGuestAttributesAccess violated" in error["message"]
    cloud.fault("no_permission")
    assert api(ALL).json()["error"]["message"] == (
        f"Required 'compute.instances.list' permission for 'projects/{vm.project}'"
    )
    assert api("zones/moon/instances").json()["error"]["message"] == (
        "Invalid value for field 'zone': 'moon'. Unknown zone."
    )


def test_a_dropped_connection_gets_no_answer(api, cloud, vm):
    cloud.fault("drop", times=1)
    with pytest.raises(httpx.TransportError):
        api(GET)
    assert api(GET).status_code == 200
    assert [call.status for call in cloud.calls(project=vm.project)] == [0, 200]


@pytest.mark.parametrize(("kind", "status"), [("hang", "TERMINATED"), ("late_answer", "RUNNING")])
def test_a_held_call_is_answered_when_cleared_and_holds_up_no_other(api, cloud, vm, kind, status):
    cloud.fault(kind, method="get")
    with ThreadPoolExecutor() as pool:
        held = pool.submit(api, GET)
        assert arrived(cloud, vm)[0].status is None
        assert api(ALL).status_code == 200
        cloud.stop(vm)
        cloud.clear_faults()
        assert held.result().json()["status"] == status


def test_latency_delays_calls_side_by_side(api, cloud, vm):
    cloud.configure(latency=2)
    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(api, GET) for _ in range(4)]
        assert [call.status for call in arrived(cloud, vm, 4)] == 4 * [None]
    assert all(answer.result().elapsed.total_seconds() > 1.99 for answer in answers)


def test_a_listing_is_slow_and_large_when_told_and_compressed_only_on_request(cloud, vm):
    cloud.configure(page_seconds=50, script_bytes=20_000)
    url = f"{cloud.url}/compute/v1/projects/{vm.project}/{ALL}"
    with httpx.Client(trust_env=False) as http:
        plain, packed = http.get(url), http.get(url, headers={"User-Agent": "me (gzip)"})
    assert plain.elapsed.total_seconds() > 0.099  # a five-hundredth of a full page
    assert plain.json() == packed.json()
    assert packed.num_bytes_downloaded < 20_000 < plain.num_bytes_downloaded
    assert [call.size for call in cloud.calls(project=vm.project)] == 2 * [len(plain.content)]


def test_quota_is_for_each_region_and_returns_when_the_minute_turns(api, cloud, vm, monkeypatch):
    clock = SimpleNamespace(time=lambda: 659.0)
    monkeypatch.setattr(gate, "time", clock)
    cloud.configure(calls_per_minute=2, listings_per_minute=1)
    assert [api(GET).status_code for _ in range(3)] == [200, 200, 403]
    assert [api(ALL).status_code for _ in range(2)] == [200, 403]
    assert api("zones/us-east1-b/instances/web-1").status_code == 404
    refused = api("zones/europe-west1-b/instances/web-1")
    assert refused.json()["error"]["details"][0]["reason"] == "RATE_LIMIT_EXCEEDED"
    assert "retry-after" not in refused.headers
    clock.time = lambda: 660.0
    assert api(GET).status_code == 200


def test_guests_have_their_own_faults_and_their_own_log(api, cloud, guest, vm):
    cloud.fault(method="guest.put", times=1)
    assert api(READ, queryPath="ns/").status_code == 404
    puts = [guest(vm, "instance/guest-attributes/a/b", "PUT").status_code for _ in range(2)]
    assert puts == [call.status for call in cloud.calls(project=vm.project, method="guest")]
    assert puts == [503, 200]
    [call] = cloud.calls(project=vm.project)
    assert (call.method, call.zone, call.name) == ("getGuestAttributes", vm.zone, "web-1")
    assert call.query == "queryPath=ns%2F"
    assert cloud.calls(project=vm.project, since=call.time + 0.001) == []
