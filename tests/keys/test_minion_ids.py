"""Ids that don't come from a VM's name: a hostname, and one that was kept at an adoption."""

from tests.support.broker import KEY, SOURCE, ZONE, new_key, on_both_databases


def test_a_chosen_hostname_takes_no_id_that_another_vm_or_source_has(start_broker, boot, cloud):
    def publish(name, project="acme-prod", **spec):
        return boot(name, project, attributes={KEY: new_key()}, **spec)

    source = SOURCE | {"minion_id": "{hostname}"}
    broker = start_broker(sources=[source, source | {"project": "acme-lab"}])
    db = publish("db", hostname="db.example.com")
    assert broker.await_key(db, "approved")["minion_id"] == "db.example.com"
    twin = publish("twin", hostname="db.example.com")
    assert broker.await_key(twin, "held")["reasons"] == ["id_taken"]

    cloud.delete(twin)
    cloud.delete(db)
    broker.await_key(db, "revoked")
    stranger = publish("db", "acme-lab", hostname="db.example.com")
    assert broker.await_key(stranger, "held")["reasons"] == ["other_source"]
    poser = publish("poser", "acme-lab", hostname=f"next.{ZONE}.c.acme-prod.internal")
    assert broker.await_key(poser, "approved")["minion_id"] == f"poser.{ZONE}.c.acme-lab.internal"


@on_both_databases
def test_a_kept_id_passes_to_each_successor_in_the_same_source(start_broker, boot, cloud):
    def approved_id(vm):
        cloud.publish(vm, KEY, new_key())
        return broker.await_key(vm, "approved")["minion_id"]

    other = SOURCE | {"name": "other", "labels": {"role": "other"}}
    broker = start_broker(sources=[SOURCE, other])
    vm = boot("db", attributes={KEY: (key := new_key())}, age_seconds=86_400)
    broker.await_key(vm, "held")
    adoption = {"keys": [{"minion_id": "old-db", "public_key": key}], "keep_ids": True}
    broker.http.post("/v1/adoptions", json=adoption | {"confirm": True}).raise_for_status()

    elsewhere = boot("db", zone="europe-west1-d")
    assert approved_id(elsewhere) == "db.europe-west1-d.c.acme-prod.internal"
    for _ in range(2):
        cloud.delete(vm)
        vm = boot("db")
        assert approved_id(vm) == "old-db"
    assert [key["instance_id"] for key in broker.keys(state="approved") if key["zone"] == ZONE] == [
        vm.instance_id
    ]

    cloud.delete(vm)
    assert approved_id(boot("db", labels={"role": "other"})) == f"db.{ZONE}.c.acme-prod.internal"
