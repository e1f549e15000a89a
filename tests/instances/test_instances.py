import subprocess

import pytest

from broker.api import lists
from broker.instances import listing
from tests.support.broker import (
    KEY,
    LABELS,
    PROJECT,
    STATUS,
    ZONE,
    eventually,
    new_key,
    on_both_databases,
    path_of,
)

pytestmark = on_both_databases


def attributes(broker, vm):
    return (broker.instance(vm) or {}).get("guest_attributes")


def test_a_value_published_with_curl_is_served(broker, boot):
    vm = boot()
    url = f"http://{vm.metadata_host}/computeMetadata/v1/instance/guest-attributes"
    put = ["curl", "-fsS", "--noproxy", "*", "-X", "PUT", "-H", "Metadata-Flavor: Google"]
    subprocess.run([*put, "--data", "Hello world", f"{url}/my-namespace/my-key"], check=True)

    assert eventually(lambda: attributes(broker, vm)) == {"my-namespace": {"my-key": "Hello world"}}
    assert broker.get(f"/v1/instances/{PROJECT}/{ZONE}/web-1").keys() >= {
        "read_at",
        "flags",
        "disks",
    }


def test_values_come_back_byte_for_byte(broker, boot):
    values = {
        "empty": "",
        "large": "x" * 262_144,
        "script": "Привет, 世界 🌍 e\u0301 \u202e",
        "crlf": "one\r\ntwo\r\n",
        "nul": "a\0b",
        "markup": "<script>\x1b[31m'\"%s{0}",
    }
    vm = boot(attributes={STATUS: "failed: \0", **{f"odd/{k}": v for k, v in values.items()}})

    assert eventually(lambda: attributes(broker, vm))["odd"] == values
    for key, value in values.items():
        response = broker.http.get(f"{path_of(vm)}/attributes/odd/{key}")
        assert response.content == value.encode()
        assert response.headers["content-type"] == "text/plain; charset=utf-8"
        assert response.headers["x-content-type-options"] == "nosniff"
    sets = {e["data"]["key"]: e["data"] for e in broker.events(types="attribute.set")}
    assert sets["nul"]["value"] == "a\0b"
    assert sets["large"]["size"] == 262_144
    assert "value" not in sets["large"]


def test_an_instance_keeps_its_facts_and_no_other_metadata(broker, boot, cloud):
    scratch = [{"device_name": f"ssd-{n}", "type": "SCRATCH"} for n in range(4)]
    declaration = (
        "spec:\n  containers:\n  - name: app\n    image: 'example.com/app:7'\n    env: hunter2"
    )
    vm = boot(
        group="web",
        template="web-v7",
        disks=[{"device_name": "os", "boot": True}, *scratch],
        metadata={"gce-container-declaration": declaration, "password": "hunter2"},
    )
    seen = eventually(lambda: broker.instance(vm))
    assert (seen["group"], seen["template"]) == ("web", "web-v7")
    assert seen["container_image"] == "example.com/app:7"
    assert seen["minion_id"] == f"web-1.{ZONE}.c.{PROJECT}.internal"
    assert seen["internal_ip"]
    assert [disk["type"] for disk in seen["disks"]] == ["PERSISTENT"] + ["SCRATCH"] * 4

    cloud.attach_disk(vm, "volume")
    eventually(lambda: len(broker.instance(vm)["disks"]) == 6)
    assert "hunter2" not in str(broker.events())


def test_each_change_is_one_event_and_an_unchanged_read_is_none(broker, boot, cloud):
    vm = boot(attributes={"app/a": "1", "guestInventory/Hostname": "noise"})
    eventually(lambda: attributes(broker, vm) == {"app": {"a": "1"}})
    read_at = broker.instance(vm)["read_at"]
    eventually(lambda: broker.instance(vm)["read_at"] > read_at)
    cloud.unpublish(vm, "app/a")
    eventually(lambda: attributes(broker, vm) == {})
    cloud.stop(vm)
    eventually(lambda: broker.instance(vm)["status"] == "TERMINATED")
    cloud.delete(vm)
    eventually(lambda: broker.instance(vm) is None)

    assert [(event["revision"], event["type"]) for event in broker.events()] == [
        (1, "instance.discovered"),
        (2, "attribute.set"),
        (3, "attribute.deleted"),
        (4, "instance.updated"),
        (5, "instance.deleted"),
    ]


@pytest.mark.parametrize("few", [2, listing.FEW])
def test_lists_filter_and_page(broker, boot, monkeypatch, few):
    monkeypatch.setattr(listing, "FEW", few)
    monkeypatch.setattr(lists, "ITEMS_AT_ONCE", 2)
    for n in range(7):
        labels = {**LABELS, "role": "web" if n % 2 else "db"}
        boot(
            f"vm-{n}",
            labels=labels,
            group="odd" if n % 2 else None,
            zone=ZONE if n else "us-east1-b",
        )
    boot("unlabelled", labels={})
    eventually(lambda: len(broker.get("/v1/instances")["instances"]) == 7)

    def names(**query):
        return [vm["name"] for vm in broker.get("/v1/instances", **query)["instances"]]

    assert names(label=["role=web", "salt=*"]) == names(group="odd") == ["vm-1", "vm-3", "vm-5"]
    assert names(zone="us-east1-b") == names(name="vm-0") == ["vm-0"]
    assert names(project="another") == names(source="another") == names(stage="ready") == []
    assert names(stage=["no_key", "failed"], label="role=db") == ["vm-2", "vm-4", "vm-6", "vm-0"]
    paged, cursor = [], {}
    while True:
        page = broker.get("/v1/instances", limit=3, **cursor)
        paged += [vm["name"] for vm in page["instances"]]
        if page["next"] is None:
            break
        cursor = {"cursor": page["next"]}
    assert paged == names()


def test_a_name_leads_to_the_successor_once_there_is_one(broker, boot, cloud):
    old = boot()
    by_name = f"/v1/instances/{PROJECT}/{ZONE}/web-1"
    eventually(lambda: broker.instance(old))
    assert broker.get(by_name)["instance_id"] == old.instance_id
    new = cloud.recreate(old)
    eventually(lambda: broker.instance(new))
    assert broker.get(by_name)["instance_id"] == new.instance_id


def test_a_private_key_is_withheld(broker, boot):
    secret = "-----BEGIN RSA PRIVATE KEY-----\nc2VjcmV0\n-----END RSA PRIVATE KEY-----\n"
    vm = boot(attributes={KEY: secret, "app/a": "1"})
    assert broker.await_key(vm, "held")["reasons"] == ["invalid_key"]
    assert broker.instance(vm)["flags"] == ["private_key"]
    assert attributes(broker, vm) == {"app": {"a": "1"}}
    assert "c2VjcmV0" not in str([broker.events(), broker.keys()])


@pytest.mark.parametrize(
    ("values", "size", "oversized"),
    [
        (998, 1, False),
        (999, 1, True),
        (15, 262_144, False),
        (17, 262_144, True),
        (40, 262_144, True),
    ],
)
def test_an_oversized_vm_is_flagged_and_its_key_still_judged(broker, boot, values, size, oversized):
    bulk = {f"bulk/{n}": "x" * size for n in range(values)}
    vm = boot(attributes={KEY: new_key(), STATUS: "ready", **bulk})
    broker.await_key(vm, "approved")
    seen = broker.instance(vm)
    assert seen["flags"] == (["oversized"] if oversized else [])
    assert seen["guest_attributes"]["bootstrap"] == {"status": "ready"}
    assert len(seen["guest_attributes"].get("bulk", ())) == (0 if oversized else values)


def test_malformed_requests_get_a_problem_that_names_the_cause(broker):
    cases = [
        ("/v1/instances?lable=a=b", 422, "`lable` is not a known parameter"),
        ("/v1/instances?label=nonsense", 422, "`label"),
        ("/v1/instances?name=a%00b", 422, "`name`"),
        ("/v1/instances?cursor=AAAA", 422, "`cursor`"),
        ("/v1/keys?source=typo", 404, "No source is called 'typo'"),
        ("/v1/events?after=99999999999999999999", 422, "`after`"),
        ("/v1/events?after=5", 410, "List again"),
        (f"/v1/instances/{PROJECT}/{ZONE}/nobody", 404, "broker why nobody"),
        ("/v1/sources?project=a", 422, "`project` is not a known parameter"),
        ("/v1/nothing", 404, "/docs"),
    ]
    for path, status, words in cases:
        response = broker.http.get(path)
        assert (response.status_code, words in response.json()["detail"]) == (status, True), path
        assert response.headers["content-type"] == "application/problem+json"
    json = {"content-type": "application/json"}
    assert "not valid JSON" in broker.http.post("/v1/refresh", content="{", headers=json).text
    assert broker.http.post("/v1/refresh", json={"minion_id": "a\0*"}).status_code == 202


def test_a_body_past_the_limit_is_refused(broker):
    def post(content):
        return broker.http.post(
            "/v1/refresh", content=content, headers={"content-type": "application/json"}
        )

    body = b'{"minion_id": "a"}'.ljust(8 * 2**20)
    assert post(body).status_code == 202
    assert post(body + b" ").status_code == post(iter([body, b" "])).status_code == 413


def test_one_vm_reads_the_same_as_in_the_list(broker, cloud):
    vms = cloud.create_members(
        PROJECT, ZONE, "web", "web-v1", 9, labels=LABELS, status="TERMINATED"
    )
    eventually(lambda: all((broker.instance(vm) or {}).get("read_at") for vm in vms))
    assert [broker.instance(vm) for vm in vms] == broker.get("/v1/instances")["instances"]
    successor = cloud.recreate(vms[4])
    eventually(lambda: broker.instance(vms[4]) is None and broker.instance(successor))
    by_name = broker.get(f"/v1/instances/{PROJECT}/{ZONE}/{successor.name}")
    assert by_name["instance_id"] == successor.instance_id


def test_a_vm_that_was_read_before_shows_its_change_and_its_deletion(broker, boot, cloud):
    vm = boot(attributes={"app/n": "1"})
    eventually(lambda: attributes(broker, vm) == {"app": {"n": "1"}})
    cloud.publish(vm, "app/n", "2")
    eventually(lambda: attributes(broker, vm) == {"app": {"n": "2"}})
    cloud.delete(vm)
    eventually(lambda: broker.events(types="instance.deleted"))
    assert broker.instance(vm) is None
