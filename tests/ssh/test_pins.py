"""Pinning and accepting host keys, through the API, the commands and the dashboard."""

import html
import re
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

from sqlalchemy import select

from broker.cli.failures import Exit
from broker.runtime import housekeeping
from broker.ssh import parsing
from broker.store.tables import HostKeys, Instance
from tests.store.samples import FORMATS
from tests.support.broker import PROJECT, STATUS, eventually, on_both_databases, path_of
from tests.support.ssh import ED25519, HOST_KEY, await_host_keys, new_host_key

EVENTS = ["host_keys.pinned", "host_keys.changed"]


def served(broker):
    return {line.split()[2] for line in broker.http.get("/v1/known_hosts").text.splitlines()}


def fingerprint(key):
    return parsing.fingerprints(parsing.parse({ED25519: key}))[ED25519]


def change(broker, cloud, vm):
    cloud.publish(vm, HOST_KEY, key := new_host_key())
    new = {ED25519: fingerprint(key)}
    eventually(lambda: await_host_keys(broker, vm, "changed")["changed"]["fingerprints"] == new)
    return key


@on_both_databases
def test_a_change_after_the_pin_waits_for_an_operator(broker, cloud, boot):
    def accept(key, client=broker.http):
        body = {"fingerprints": [fingerprint(key)], "note": "Checked"}
        return client.post(f"{path_of(vm)}/host-keys/accept", json=body)

    def metric():
        name = re.escape(f'broker_changed_host_keys{{source="{PROJECT}"}}')
        return float(re.search(f"{name} (.*)", broker.http.get("/metrics").text)[1])

    vm = boot(attributes={HOST_KEY: new_host_key()})
    await_host_keys(broker, vm, "unpinned")
    cloud.publish(vm, HOST_KEY, first := new_host_key())  # as cloud-init may
    cloud.publish(vm, STATUS, "ready")
    await_host_keys(broker, vm, "pinned")
    assert (served(broker), metric(), accept(first).json()["code"]) == ({first}, 0, "not_changed")

    seen = change(broker, cloud, vm)
    swapped_in = change(broker, cloud, vm)
    assert accept(seen).json()["code"] == "other_host_keys"
    assert accept(swapped_in, broker.client(broker.create_token("a", "salt"))).status_code == 403
    outsider = broker.client(broker.create_token("b", "approve", projects=["acme-other"]))
    assert accept(swapped_in, outsider).status_code == 404
    assert (served(broker), metric()) == ({first}, 1)
    assert broker.wait("host_keys", vm).json()["value"] == {ED25519: f"{ED25519} {first}"}
    assert "SSH host keys" in "".join(broker.get(f"{path_of(vm)}/why")["warnings"])

    accepted = accept(swapped_in).json()
    assert (served(broker), metric(), accepted["changed"]) == ({swapped_in}, 0, None)
    events = broker.events(types=EVENTS)
    assert [event["type"].partition(".")[2] for event in events] == [
        *("pinned", "changed", "changed", "pinned")
    ]
    assert (events[-1]["data"], events[-1]["note"]) == (accepted, "Checked")
    assert events[-1]["actor"] == accepted["pinned_by"] is not None
    # Salt's side knows nothing of all this.
    assert (
        broker.keys() == [event for event in broker.events() if event["type"][:4] == "key."] == []
    )


@on_both_databases
def test_keys_are_pinned_at_five_minutes_though_the_vm_is_never_read_again(
    start_broker, boot, cloud, monkeypatch
):
    monkeypatch.setattr(housekeeping, "EVERY_SECONDS", 0.1)
    broker = start_broker()
    vm = boot(attributes={HOST_KEY: new_host_key()}, age_seconds=120)
    await_host_keys(broker, vm, "unpinned")
    broker.stop()
    cloud.fault(status=503)
    with broker.open_database() as database, database.write() as tx:
        [row] = tx.session.scalars(select(HostKeys))
        assert row.due_at - tx.session.get(Instance, row.ref).started_at == timedelta(minutes=5)
        row.due_at = tx.now + timedelta(seconds=1)  # in place of waiting three minutes
    broker.start()
    await_host_keys(broker, vm, "pinned")
    assert [event["type"] for event in broker.events(types=EVENTS)] == ["host_keys.pinned"]


def test_an_upgrade_pins_the_keys_that_were_already_stored(start_broker, cloud, tmp_path):
    file, key = shutil.copy(FORMATS / "0002.sqlite", tmp_path), new_host_key()
    with closing(sqlite3.connect(file)) as old, old:
        add = "INSERT INTO attributes SELECT ref, ?, ? FROM instances WHERE name = ?"
        for name, value in (("web", key), ("late", "no key"), ("deleted", new_host_key())):
            old.execute(add, [HOST_KEY, value.encode(), name])
        old.execute("UPDATE instances SET started_at = '2020-01-01 00:00:00.000000'")
    cloud.fault(status=503)  # so the keys can come from the database alone

    broker = start_broker(database=f"sqlite:///{file}")

    [event] = eventually(lambda: broker.events(types=EVENTS))
    assert (event["type"], event["data"]["name"], served(broker)) == (EVENTS[0], "web", {key})


def test_the_commands_show_and_accept_a_change(broker, cloud, pinned, cli):
    vm = pinned()
    pinned("web-2")
    assert "no changed host keys" in cli("host-keys", "accept", "web-1").error(Exit.FAILED)
    new = change(broker, cloud, vm)

    assert re.findall(r"web-\d +\S+ +\S+ +(\w+)", cli("host-keys").ok()) == ["changed", "pinned"]
    [listed] = cli("host-keys", "list", "--changed", "--json").json()["host_keys"]
    assert listed["name"] == "web-1"
    unconfirmed = cli("host-keys", "accept", "web-1")
    assert unconfirmed.code and fingerprint(new) in unconfirmed.out
    for wrong in (fingerprint(new_host_key()), "MD5:00"):
        assert cli("host-keys", "accept", "web-1", "--fingerprint", wrong).code
    assert new not in cli("known-hosts").ok()
    cli("host-keys", "accept", "web-1", "--fingerprint", f" {fingerprint(new)}\n").ok()
    assert cli("known-hosts", "web-1").ok() == f"web-1 {ED25519} {new}\n"


def test_the_dashboard_shows_a_change_and_accepts_only_what_it_showed(broker, cloud, pinned):
    def form(page):
        text = html.unescape(broker.http.get(page).text)
        action = re.search(r'action="([^"]*/host-keys/accept)"', text)[1]
        return action, {"fingerprints": re.search(r'name="fingerprints" value="(.*?)"', text)[1]}

    vm = pinned()
    page = path_of(vm).replace("/v1/instances", "/vms")
    [old] = served(broker)
    assert fingerprint(old) in broker.http.get(page).text
    change(broker, cloud, vm)
    action, stale = form("/review")
    new = change(broker, cloud, vm)

    assert "1 VM changed SSH host keys" in broker.http.get("/").text
    reader = broker.client(broker.create_token("reader", "read"))
    assert fingerprint(new) in (shown := reader.get("/review").text) and action not in shown
    assert reader.post(action, data=form(page)[1]).status_code == 403
    assert broker.http.post(action, data=stale).status_code == 409
    assert broker.http.post(action, data=form(page)[1]).status_code == 303
    assert served(broker) == {new}
    assert "SSH host keys" not in broker.http.get("/review").text
    assert "host_keys.changed" in broker.http.get("/events").text


def test_a_wait_ends_when_there_is_a_key_to_serve(broker, cloud, boot):
    vm, key = boot(attributes={HOST_KEY: "no key", "hostkeys/rdp": "3C" * 20}), new_host_key()
    eventually(lambda: (broker.instance(vm) or {}).get("guest_attributes"))
    assert broker.wait("host_keys", vm, timeout=0).status_code == 408
    with ThreadPoolExecutor() as threads:
        one, fleet = (
            threads.submit(broker.wait, "host_keys", **which)
            for which in ({"vm": vm}, {"count": 1})
        )
        eventually(lambda: "broker_open_waits 2" in broker.http.get("/metrics").text)
        cloud.publish(vm, HOST_KEY, key)
        assert one.result().json()["value"] == {ED25519: f"{ED25519} {key}"}
        assert fleet.result().json()["instances"][0]["value"] == {ED25519: f"{ED25519} {key}"}
    cloud.relabel(vm, {})
    eventually(lambda: broker.instance(vm)["stage"] == "not_selected")
    assert broker.wait("host_keys", vm).json()["code"] == "not_selected"
    off = broker.wait("host_keys", boot("off", guest_attributes=False))
    assert (off.status_code, off.json()["code"]) == (424, "attributes_disabled")
