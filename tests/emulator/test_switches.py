"""Each value of each switch changes what a client sees, in the way that the manual says."""

from types import SimpleNamespace

import pytest

from broker.emulator import SWITCHES, gate, instance, serial

INSTANCES = "zones/europe-west1-c/instances"
ALL = "aggregated/instances"
GUEST = "instance/guest-attributes/"
VERSION = {"X-Goog-Api-Version": "2026-11-01"}


class Probes:
    """A method for each switch. It gives what it saw; EXPECTED has that for each value."""

    def __init__(self, cloud, api, guest, http, vm):
        self.cloud, self.api, self.guest, self.http, self.vm = cloud, api, guest, http, vm
        cloud.publish(vm, "ns/k", "v")

    def read(self, name="web-1", **query):
        return self.api(f"{INSTANCES}/{name}/getGuestAttributes", **query)

    def changes(self, vm, field, act):
        before = self.cloud.describe(vm)[field]
        return self.cloud.describe(act(vm) or vm)[field] != before

    def create(self, name, **spec):
        return self.cloud.create(self.vm.project, self.vm.zone, name, age_seconds=60, **spec)

    def error(self, kind):
        self.cloud.fault(kind)
        return self.read().json()["error"]["errors"][0]

    def statuses_of_puts(self):
        self.cloud.configure(guest_limit=True)
        return [self.guest(self.vm, GUEST + "ns/k", "PUT").status_code for _ in range(11)]

    def port_after(self, act):
        self.cloud.write_serial(self.vm, "line\n")
        act(self.vm)
        return self.cloud.serial_output(self.vm)

    def etag_header(self):
        return "etag" in self.read().headers

    def read_by_id(self):
        return self.read(self.vm.instance_id).status_code

    def read_without_query(self):
        return self.read().status_code

    def namespace_without_slash(self):
        return self.read(queryPath="ns").status_code

    def single_key_shape(self):
        return self.read(queryPath="ns/k").json().get("variableValue")

    def attribute_order(self):
        self.create("many", attributes={f"ns/k{n}": "" for n in range(30)})
        return self.read("many").content == self.read("many").content

    def empty_value(self):
        self.cloud.publish(self.vm, "ns/k", "")
        return self.read().json()["queryValue"]["items"][0].get("value")

    def no_attributes(self):
        return self.read(self.create("blank").name, queryPath="").status_code

    def emptied_namespace(self):
        self.cloud.unpublish(self.vm, "ns/k")
        return self.read(queryPath="ns/").status_code

    def read_while_stopping(self):
        self.cloud.set_status(self.vm, "STOPPING")
        return self.read().status_code

    def read_while_suspended(self):
        self.cloud.set_status(self.vm, "SUSPENDED")
        return self.read().status_code

    def org_policy_reason(self):
        return self.error("org_policy")["reason"]

    def permission_reason(self):
        return self.error("no_permission")["reason"]

    def quota_domain(self):
        return self.error("quota")["domain"]

    def quota_metrics(self):
        self.cloud.configure(calls_per_minute=1)
        self.api(f"{INSTANCES}/web-1")
        return self.read().status_code

    def unversioned_listing(self):
        self.cloud.fault("unreachable", zone="us-east1-b")
        return self.api(ALL).status_code

    def version_with_partial_success(self):
        return self.api(ALL, headers=VERSION, returnPartialSuccess="true").status_code

    def unreachable_spelling(self):
        self.cloud.fault("unreachable", zone="us-east1-b")
        return self.api(ALL, headers=VERSION).json()["unreachables"][0][:8]

    def missing_zone_warning(self):
        self.cloud.fault("unreachable", zone="us-east1-b")
        listing = self.api(ALL, headers=VERSION).json()
        return listing["items"]["zones/us-east1-b"]["warning"]["code"], "unreachables" in listing

    def empty_label_filter(self):
        self.create("tagged", labels={"on-call": ""})
        return "items" in self.api(INSTANCES, filter="labels.on-call:*").json()

    def pages(self):
        self.create("web-2")
        return len(self.api(INSTANCES, maxResults=2).json().get("items", []))

    def page_position(self):
        self.create("web-2")
        token = self.api(INSTANCES, maxResults=1).json()["nextPageToken"]
        self.cloud.delete(self.vm)
        return len(self.api(INSTANCES, pageToken=token).json().get("items", []))

    def empty_zonal_items(self):
        return self.api("zones/us-east1-b/instances").json().get("items")

    def dollar_fields(self):
        return "kind" in self.api(ALL, **{"$fields": "items"}).json()

    def field_mask_header(self):
        return "kind" in self.api(ALL, headers={"X-Goog-FieldMask": "items"}).json()

    def unset_effective_metadata(self):
        status = self.cloud.describe(self.create("unset", guest_attributes=None))["resourceStatus"]
        return status["effectiveInstanceMetadata"].get("enableGuestAttributesMetadataValue")

    def fingerprint_on_project_metadata(self):
        change = self.cloud.set_project_metadata
        return self.changes(self.vm, "fingerprint", lambda vm: change(vm.project, {"a": "b"}))

    def fingerprint_on_publish(self):
        return self.changes(self.vm, "fingerprint", lambda vm: self.cloud.publish(vm, "a/b", ""))

    def start_time_on_reboot(self):
        return self.changes(self.create("old"), "lastStartTimestamp", self.cloud.reboot)

    def recreated_attributes(self):
        return self.cloud.attributes(self.cloud.recreate(self.vm))

    def repaired_id(self):
        return self.changes(self.create("m", group="g"), "id", self.cloud.recreate)

    def repaired_creation_time(self):
        return self.changes(self.create("m", group="g"), "creationTimestamp", self.cloud.recreate)

    def serial_delay(self):
        return bool(self.port_after(lambda _: None))

    def serial_line_ends(self):
        return self.port_after(lambda vm: self.cloud.write_serial(vm, "tty\r\n"))

    def serial_after_reboot(self):
        return bool(self.port_after(self.cloud.reboot))

    def serial_after_stop(self):
        return bool(self.port_after(self.cloud.stop))

    def serial_while_stopped(self):
        self.cloud.stop(self.vm)
        return self.api(f"{INSTANCES}/web-1/serialPort").status_code

    def serial_quota(self):
        self.cloud.configure(calls_per_minute=1)
        self.read()
        return self.api(f"{INSTANCES}/web-1/serialPort").status_code

    def guest_limit_counts(self):
        for _ in range(10):
            self.read()
        return self.statuses_of_puts()[0]

    def guest_limit_status(self):
        return max(self.statuses_of_puts())

    def odd_attribute_names(self):
        return self.guest(self.vm, GUEST + "ns/<b>", "PUT").status_code

    def non_utf8_values(self):
        return self.guest(self.vm, GUEST + "ns/k", "PUT", b"\xff").status_code

    def missing_flavor_header(self):
        return self.http.get(f"http://{self.vm.metadata_host}/computeMetadata/v1/").status_code

    def forwarded_requests(self):
        headers = {"Metadata-Flavor": "Google", "X-Forwarded-For": "127.0.0.1"}
        url = f"http://{self.vm.metadata_host}/computeMetadata/v1/"
        return self.http.get(url, headers=headers).status_code


EXPECTED = {
    "etag_header": [False, True],
    "read_by_id": [200, 404],
    "read_without_query": [200, 400],
    "namespace_without_slash": [200, 404],
    "single_key_shape": [None, "v"],
    "attribute_order": [True, False],
    "empty_value": ["", None],
    "no_attributes": [404, 200],
    "emptied_namespace": [404, 200],
    "read_while_stopping": [200, 400, 503],
    "read_while_suspended": [200, 400],
    "org_policy_reason": ["conditionNotMet", "failedPrecondition"],
    "permission_reason": ["forbidden", "insufficientPermissions"],
    "quota_domain": ["usageLimits", "global"],
    "quota_metrics": [200, 403],
    "unversioned_listing": [503, 200],
    "version_with_partial_success": [200, 400],
    "unreachable_spelling": ["zones/us", "us-east1", "https://", "some loc", "regions/"],
    "missing_zone_warning": [("UNREACHABLE", True), ("PARTIAL_SUCCESS", False)],
    "empty_label_filter": [True, False],
    "pages": [2, 1, 0],
    "page_position": [1, 0],
    "empty_zonal_items": [None, []],
    "dollar_fields": [False, True],
    "field_mask_header": [False, True],
    "unset_effective_metadata": [None, False],
    "fingerprint_on_project_metadata": [True, False],
    "fingerprint_on_publish": [False, True],
    "start_time_on_reboot": [False, True],
    "recreated_attributes": [{}, {"ns/k": "v"}],
    "repaired_id": [True, False],
    "repaired_creation_time": [True, False],
    "serial_delay": [True, False],
    "serial_line_ends": ["line\r\ntty\r\n", "line\ntty\n"],
    "serial_after_reboot": [True, False],
    "serial_after_stop": [False, True],
    "serial_while_stopped": [400, 200],
    "serial_quota": [200, 403],
    "guest_limit_counts": [200, 429],
    "guest_limit_status": [429, 503],
    "odd_attribute_names": [400, 200],
    "non_utf8_values": [200, 400],
    "missing_flavor_header": [403, 200],
    "forwarded_requests": [403, 200],
}


@pytest.mark.parametrize(
    ("switch", "value"), [(name, value) for name, values in SWITCHES.items() for value in values]
)
def test_a_switch_has_its_effect(cloud, api, guest, http, vm, monkeypatch, switch, value):
    still = SimpleNamespace(time=lambda: 600.0, monotonic=lambda: 600.0)
    if switch.startswith(("quota", "guest_limit", "serial")):  # no window may end in mid-test
        for module in (gate, instance, serial):
            monkeypatch.setattr(module, "time", still)
    cloud.configure(**{switch: value})
    seen = getattr(Probes(cloud, api, guest, http, vm), switch)()
    assert seen == EXPECTED[switch][SWITCHES[switch].index(value)]
