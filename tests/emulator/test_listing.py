"""Listings: pages, filters and field masks, raw and through Google's client."""

import pytest
from google.api_core import exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud import compute_v1
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.emulator import SWITCHES, filters, masks
from broker.emulator.errors import Refusal
from broker.emulator.settings import Settings

ALL = "aggregated/instances"
ZONES = ("europe-west1-c", "us-east1-b", "us-east1-c")


@pytest.fixture
def google(cloud):
    options = {"api_endpoint": cloud.url}
    with compute_v1.InstancesClient(
        credentials=AnonymousCredentials(), client_options=options
    ) as client:
        yield client


def fill(cloud, project, count):
    return cloud.create_many(
        {"project": project, "zone": ZONES[n % 3], "name": f"vm-{n}", "labels": {"odd": str(n % 2)}}
        for n in range(count)
    )


def names(page):
    return [vm["name"] for scope in page["items"].values() for vm in scope.get("instances", [])]


@pytest.mark.parametrize("pages", SWITCHES["pages"])
@pytest.mark.parametrize("position", SWITCHES["page_position"])
def test_googles_client_pages_through_each_vm_once(cloud, google, project, pages, position):
    cloud.configure(pages=pages, page_position=position)
    odd = sorted((vm.zone, vm.name) for vm in fill(cloud, project, 60)[1::2])
    request = {"project": project, "filter": "labels.odd = 1", "max_results": 7}
    listed = [
        (scope.removeprefix("zones/"), vm.name)
        for scope, found in google.aggregated_list(request)
        for vm in found.instances
    ]
    assert sorted(listed) == odd
    zonal = [(ZONES[1], vm.name) for vm in google.list(request | {"zone": ZONES[1]})]
    assert zonal == [each for each in odd if each[0] == ZONES[1]]


def test_googles_client_reads_a_vm_its_attributes_and_the_errors(cloud, google, vm):
    place = {"project": vm.project, "zone": vm.zone}
    found = google.get(**place, instance=vm.instance_id)
    assert (str(found.id), found.name, found.labels) == (
        vm.instance_id,
        "web-1",
        {"salt": "minion"},
    )
    assert found.resource_status.effective_instance_metadata.enable_guest_attributes_metadata_value

    request = place | {"instance": vm.name, "query_path": ""}
    with pytest.raises(exceptions.NotFound, match="of type 'Guest Attribute'"):
        google.get_guest_attributes(request)
    cloud.publish(vm, "ns/k", "v")
    assert google.get_guest_attributes(request).query_value.items[0].value == "v"

    cloud.fault("quota")
    with pytest.raises(exceptions.Forbidden) as raised:
        google.get_guest_attributes(request)
    assert raised.value.errors[0]["reason"] == "rateLimitExceeded"


def test_a_page_holds_500_vms(api, cloud, project):
    fill(cloud, project, 501)
    first = api(ALL).json()
    last = api(ALL, pageToken=first["nextPageToken"]).json()
    assert (len(names(first)), len(names(last))) == (500, 1)
    assert "nextPageToken" not in last
    assert last["items"]["zones/europe-west1-c"]["warning"]["code"] == "NO_RESULTS_ON_PAGE"


FILTERS = {
    "": "abc",
    "labels.salt = minion": "ab",
    'labels.salt="minion"': "ab",
    "labels.salt != minion": "c",
    "labels.role:*": "ac",
    "NOT labels.role:*": "b",
    "(labels.salt = minion) (labels.role:*)": "a",
    '(labels.salt = "minion") AND (status = TERMINATED)': "b",
    "name = c OR name = b AND labels.salt:*": "b",
    "labels.empty = ''": "b",
    "name > a": "bc",
    "scheduling.preemptible = false": "abc",
    "labels.role eq w.*": "a",
    "labels.role eq w": "",
    "labels.role ne web": "bc",
    "(name eq (a|b)) (status ne 'TERM.*')": "a",
    "zone eq .*us-east1-b": "abc",
}


def test_filters_select_in_both_dialects(api, cloud, project):
    zone = "us-east1-b"
    cloud.create(project, zone, "a", labels={"salt": "minion", "role": "web"})
    cloud.create(project, zone, "b", labels={"salt": "minion", "empty": ""}, status="TERMINATED")
    cloud.create(project, zone, "c", labels={"role": "db"})
    assert {text: "".join(names(api(ALL, filter=text).json())) for text in FILTERS} == FILTERS


@pytest.mark.parametrize(
    "query",
    [
        {"filter": "(name eq a) (status = RUNNING)"},
        {"filter": "name ="},
        {"filter": "(name = a"},
        {"filter": "name eq ("},
        {"filter": "colour = red"},
        {"filter": "(" * 2000},
        {"fields": "items("},
        {"fields": "items)"},
        {"fields": "a,,b"},
        {"fields": "a(b)c"},
        {"maxResults": "501"},
        {"maxResults": "-1"},
        {"pageToken": "é"},
        {"pageToken": "W10="},
    ],
    ids=lambda query: str(query)[:50],
)
def test_a_malformed_query_is_a_400(api, query):
    assert api(ALL, **query).json()["error"]["code"] == 400


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*"()\"'*:=,/.[ ", "name", "labels.a", " eq ", " OR ", "NOT "])))
def test_any_filter_or_mask_is_parsed_or_refused(parts):
    for parse in (masks.parse, lambda text: filters.parse(text, Settings())):
        try:
            parse("".join(parts))
        except Refusal as refusal:
            assert refusal.status == 400


@pytest.mark.parametrize(
    "how",
    [
        {"fields": "items/*/instances(name,disks(boot)),nextPageToken"},
        {"$fields": "items/*/instances/name,items/*/instances/disks/boot,nextPageToken"},
        {"headers": {"X-Goog-FieldMask": "items.*.instances(name,disks.boot),next_page_token"}},
    ],
)
def test_a_mask_drops_whatever_it_does_not_name(api, cloud, project, how):
    fill(cloud, project, 2)
    page = api(ALL, maxResults=1, **how).json()
    assert page.keys() == {"items", "nextPageToken"}
    assert page["items"].pop("zones/europe-west1-c") == {
        "instances": [{"name": "vm-0", "disks": [{"boot": True}]}]
    }
    assert set(map(len, page["items"].values())) == {0}


def test_each_change_shows_in_the_next_listing_with_a_new_fingerprint(api, cloud, vm):
    seen = set()
    for change in (
        lambda: cloud.relabel(vm, {"a": "b"}),
        lambda: cloud.stop(vm),
        lambda: cloud.rename(vm, "web-2"),
        lambda: cloud.start(vm),
        lambda: cloud.attach_disk(vm, "data"),
        lambda: cloud.detach_disk(vm, "data"),
        lambda: cloud.set_metadata(vm, {"enable-guest-attributes": None}),
        lambda: cloud.set_project_metadata(vm.project, {"enable-guest-attributes": "1"}),
        lambda: cloud.set_service_account(vm, None),
        lambda: cloud.recreate(vm, keep_id=True),
    ):
        change()
        [listed] = api(ALL).json()["items"][f"zones/{vm.zone}"]["instances"]
        assert listed == cloud.describe(vm)
        assert listed["fingerprint"] not in seen
        seen.add(listed["fingerprint"])


def test_an_unreachable_zone_fails_the_old_contract_and_is_named_in_the_new(api, cloud, project):
    fill(cloud, project, 2)
    cloud.fault("unreachable", project=project, zone="us-east1-b")
    assert api(ALL).status_code == 503
    for partial in (
        api(ALL, returnPartialSuccess="true"),
        api(ALL, headers={"X-Goog-Api-Version": "2026-11-01"}),
    ):
        assert names(partial.json()) == ["vm-0"]
        assert partial.json()["unreachables"] == ["zones/us-east1-b"]
    assert api("zones/us-east1-b/instances/vm-1").status_code == 503
    assert api("zones/europe-west1-c/instances/vm-0").status_code == 200


def test_a_listing_can_leave_out_vms_that_exist(api, cloud, project):
    fill(cloud, project, 2)
    cloud.fault("empty_listing", project=project, name="vm-1")
    assert names(api(ALL).json()) == ["vm-0"]
    cloud.fault("empty_listing", project=project)
    assert names(api(ALL).json()) == []
    assert api("zones/us-east1-b/instances/vm-1").status_code == 200
