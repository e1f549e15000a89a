"""Starting and stopping the emulator, and driving VMs through their lives."""

import base64
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from broker.emulator import Control, ControlError, Emulator

ZONE = "europe-west1-c"
INSTANCES = f"zones/{ZONE}/instances"


def test_a_port_in_use_raises_oserror():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="in use"):
        Emulator(port=taken.getsockname()[1]).start()


def test_stopping_cuts_hung_calls_and_frees_the_port():
    with ThreadPoolExecutor() as pool:
        with Emulator() as emulator, Control(emulator.url) as cloud:
            cloud.fault("hang")
            url = f"{emulator.url}/compute/v1/projects/p/{INSTANCES}"
            hung = pool.submit(httpx.get, url, timeout=None)
            while not cloud.calls():
                time.sleep(0.01)
        assert isinstance(hung.exception(), httpx.TransportError)
    with Emulator(port=emulator.port) as again:
        assert again.url == emulator.url


def test_as_a_proxy_it_refuses_to_connect(cloud):
    with pytest.raises(httpx.ProxyError, match="403"):
        httpx.get(cloud.url.replace("http", "https"), proxy=cloud.url)


def test_a_stop_and_a_rename_keep_the_vm(api, cloud, vm):
    cloud.publish(vm, "ns/k", "v")
    before = cloud.describe(vm)
    cloud.stop(vm)
    renamed = cloud.rename(vm, "web-2")
    after = api(f"{INSTANCES}/web-2").json()
    assert renamed.instance_id == after["id"] == vm.instance_id
    assert after["status"] == "TERMINATED"
    assert after["lastStopTimestamp"] >= after["creationTimestamp"] == before["creationTimestamp"]
    assert after["disks"] == before["disks"]
    assert cloud.attributes(renamed) == {"ns/k": "v"}
    assert api(f"{INSTANCES}/web-1").status_code == 404


@pytest.mark.parametrize("keep_id", [False, True])
def test_a_recreated_vm_starts_blank(api, cloud, vm, keep_id):
    cloud.publish(vm, "ns/k", "v")
    new = cloud.recreate(vm, keep_id=keep_id)
    assert cloud.instances(vm.project) == [new]
    assert cloud.attributes(new) == {}
    assert cloud.describe(new)["labels"] == {"salt": "minion"}
    assert api(f"{INSTANCES}/{vm.instance_id}").status_code == (200 if keep_id else 404)


def test_members_name_their_group_and_template(cloud, project):
    members = cloud.create_members(project, ZONE, "web", "web-v7", 3, metadata={"a": "b"})
    assert len({vm.name for vm in members}) == 3
    metadata = cloud.metadata(members[0])
    assert metadata["created-by"].endswith(f"/zones/{ZONE}/instanceGroupManagers/web")
    assert metadata["instance-template"].endswith("/global/instanceTemplates/web-v7")
    assert metadata["a"] == "b"


@pytest.mark.parametrize(
    ("mistake", "status", "message"),
    [
        (lambda c, vm: c.create(vm.project, ZONE, "web-1"), 409, "already exists"),
        (lambda c, vm: c.create(vm.project, ZONE, "Web"), 422, "name"),
        (lambda c, vm: c.create(vm.project, "moon", "a"), 422, "zone"),
        (lambda c, vm: c.create(vm.project, ZONE, "a", lables={}), 422, "lables"),
        (lambda c, vm: c.create(vm.project, ZONE, "a", attributes={"k": ""}), 400, "NAMESPACE/KEY"),
        (
            lambda c, vm: c.create_many(2 * [{"project": vm.project, "zone": ZONE, "name": "a"}]),
            409,
            "already exists",
        ),
        (lambda c, vm: c.get(vm.project, ZONE, "absent"), 404, "was not found"),
        (lambda c, vm: c.set_status(vm, "ASLEEP"), 422, "RUNNING"),
        (lambda c, vm: c.unpublish(vm, "ns/k"), 404, "ns/k"),
        (lambda c, vm: c.detach_disk(vm, "data"), 400, "No attached disk"),
        (lambda c, vm: c.fault("unreachable"), 422, "needs a zone"),
        (lambda c, vm: c.fault(method="Get"), 422, "getGuestAttributes"),
        (lambda c, vm: c.configure(pages="few"), 422, "short"),
        (lambda c, vm: c.calls(vm="web-1"), 422, "vm"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(cloud, vm, mistake, status, message):
    with pytest.raises(ControlError, match=message) as raised:
        mistake(cloud, vm)
    assert raised.value.status == status
    assert cloud.instances(vm.project) == [vm]


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (INSTANCES, None, 400),
        (INSTANCES, {"name": "a"}, 400),
        (INSTANCES, {"name": "web-1", "disks": [{"boot": True}]}, 409),
        (INSTANCES, {"name": "a", "disks": [{"source": "disks/absent"}]}, 404),
        (f"{INSTANCES}/web-1/setLabels", {"labelFingerprint": "stale"}, 412),
        (f"{INSTANCES}/web-1/setMetadata", {"items": []}, 412),
        (f"{INSTANCES}/web-1/setMachineType", {"machineType": "e2-micro"}, 400),
        (f"{INSTANCES}/web-1/simulateMaintenanceEvent", {}, 404),
    ],
)
def test_a_bad_write_gets_googles_error_and_changes_nothing(api, cloud, vm, path, body, status):
    before = api(INSTANCES).json()
    assert api(path, "POST", json=body).json()["error"]["code"] == status
    assert api(INSTANCES).json() == before


@pytest.mark.parametrize(
    ("body", "content_type", "message"),
    [
        ("{", "application/json", "JSON"),
        (r'{"labels": {"a": "\ud800"}}', "application/json", "labels.a"),
        ('{"labels": {}}', "application/x-www-form-urlencoded", "Content-Type: application/json"),
    ],
)
def test_a_body_that_is_not_json_text_is_explained(cloud, http, vm, body, content_type, message):
    url = f"{cloud.url}/control/instances/{vm.project}/{vm.zone}/{vm.name}"
    response = http.patch(url, content=body, headers={"Content-Type": content_type})
    assert response.status_code == 422
    assert message in response.json()["detail"]


def test_the_control_api_describes_itself(cloud, http):
    assert "/faults" in http.get(f"{cloud.url}/control/openapi.json").json()["paths"]


def test_a_fingerprint_is_taken_in_the_url_safe_alphabet_that_gcloud_sends(api, cloud, vm):
    sent = ""
    while not {"-", "_"} <= set(sent):
        current = cloud.describe(vm)["metadata"]["fingerprint"]
        fingerprint = base64.urlsafe_b64encode(base64.b64decode(current)).decode()
        sent += fingerprint
        body = {"fingerprint": fingerprint, "items": [{"key": "sent", "value": sent}]}
        assert api(f"{INSTANCES}/web-1/setMetadata", "POST", json=body).status_code == 200
    assert api(f"{INSTANCES}/web-1/setMetadata", "POST", json=body).status_code == 412
