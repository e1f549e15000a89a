"""The names that host keys are served under."""

from collections import defaultdict
from dataclasses import replace
from datetime import timedelta

import pytest

from broker.instances import observations
from broker.instances.facts import Facts
from broker.ssh import known_hosts
from broker.store.tables import Instance
from tests.support.broker import LABELS, PROJECT, SOURCE, ZONE, eventually, on_both_databases
from tests.support.ssh import ED25519, HOST_KEY, new_host_key

OTHER = "example.com:lab"


@pytest.fixture
def broker(start_broker, connect):
    return connect(start_broker(sources=[SOURCE, {"project": OTHER, "labels": LABELS}]))


def names(broker, client=None, **query):
    """The keys that each name stands for."""
    response = (client or broker.http).get("/v1/known_hosts", params=query)
    assert (response.status_code, response.headers["content-type"][:10]) == (200, "text/plain")
    found = defaultdict(set)
    for line in response.text.splitlines():
        hosts, kind, key = line.split(" ")
        assert kind == ED25519
        for host in hosts.split(","):
            found[host].add(key)
    return dict(found)


def dns(name):
    return f"{name}.{ZONE}.c.{PROJECT}.internal"


@on_both_databases
def test_names_come_from_compute_and_a_shared_one_is_left_out(broker, cloud, pinned, monkeypatch):
    monkeypatch.setattr(known_hosts, "VMS_AT_ONCE", 1)
    ours, theirs = new_host_key(), new_host_key()
    forged = f"{ours}\n@cert-authority * {ED25519} {ours}"
    attributes = {HOST_KEY: ours, "hostkeys/ssh-rsa": forged, "salt/minion-id": "db-1"}
    web = pinned(attributes=attributes, hostname="www.example.com", external_ip="203.0.113.7")
    lab = pinned(attributes={HOST_KEY: theirs}, project=OTHER, hostname=dns("web-1"))
    address = broker.instance(web)["internal_ip"]
    assert broker.instance(lab)["internal_ip"] == address

    web_names = [dns("web-1"), "www.example.com", "203.0.113.7", f"compute.{web.instance_id}"]
    lab_names = [f"web-1.{ZONE}.c.lab.example.com.internal", f"compute.{lab.instance_id}"]
    expected = {name: {ours} for name in web_names} | {name: {theirs} for name in lab_names}
    assert names(broker) == expected
    for name, keys in expected.items():
        assert names(broker, host=name.upper()) == {name: keys}
    for host in (address, "web-1", "db-1", "*", web.instance_id, "web-1.example.com"):
        assert names(broker, host=host) == {}

    alone = {name: {ours} for name in [*web_names, address]}
    limited = broker.client(broker.create_token("limited", "read", projects=[PROJECT]))
    assert names(broker, project=PROJECT) == names(broker, limited) == alone
    assert names(broker, limited, host="web-1") == {"web-1": {ours}}
    assert names(broker, limited, host=lab_names[1]) == names(broker, label="role=db") == {}
    assert [vm["project"] for vm in limited.get("/v1/host_keys").json()["host_keys"]] == [PROJECT]
    for query in ({"host": "web-1\n*"}, {"hots": "web-1"}):
        assert broker.http.get("/v1/known_hosts", params=query).status_code == 422

    cloud.delete(lab)
    eventually(lambda: names(broker) == alone)
    cloud.relabel(web, {})
    eventually(lambda: names(broker) == {})


@pytest.mark.parametrize("hostname", ["*.example.com", "a.example.com,*", "compute.1", "10.0.0.9"])
def test_a_custom_host_name_is_never_a_pattern_or_another_kind_of_name(broker, pinned, hostname):
    vm = pinned(hostname=hostname)
    address = broker.instance(vm)["internal_ip"]
    assert set(names(broker)) == {dns("web-1"), address, f"compute.{vm.instance_id}"}


@on_both_databases
def test_a_successor_has_the_names_before_the_deletion_is_confirmed(broker, cloud, pinned):
    old = pinned()
    cloud.fault(status=503)
    with broker.open_database() as database, database.write() as tx:
        row = tx.session.get(Instance, f"{PROJECT}/{ZONE}/{old.instance_id}")
        facts = Facts(**{name: getattr(row, name) for name in Facts.__slots__})
        facts = replace(facts, instance_id="7", started_at=row.started_at + timedelta(seconds=1))
        observations.record(tx, [observations.Observation(f"{PROJECT}/{ZONE}/7", facts)])

    assert len(broker.get("/v1/instances")["instances"]) == 2
    assert [vm["instance_id"] for vm in broker.get("/v1/host_keys")["host_keys"]] == ["7"]
    assert names(broker) == names(broker, host=dns("web-1")) == {}
