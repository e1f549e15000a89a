"""Lists of any size: whole or plainly broken, in bounded memory, however slowly they are read."""

import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import pytest
from sqlalchemy import insert

from broker.api import connections, lists, shares
from broker.errors import Unavailable
from broker.instances import listing
from broker.model import instance_ref
from broker.store.tables import Attribute
from tests.support.broker import KEY, eventually, new_key, on_both_databases, path_of
from tests.support.memory import MIB, peak_memory
from tests.support.receiver import emit


def fill(broker, boot, count, megabytes):
    """VMs that the broker has read, and whose stored attributes are then made large."""
    vms = [boot(f"vm-{number:02}", status="TERMINATED") for number in range(count)]
    eventually(lambda: all((broker.instance(vm) or {}).get("read_at") for vm in vms))
    with broker.open_database() as database, database.write() as tx:
        for vm in vms:
            ref, value = instance_ref(vm.project, vm.zone, vm.instance_id), "x" * (MIB // 4)
            rows = [{"ref": ref, "path": f"a/{n}", "value": value} for n in range(4 * megabytes)]
            tx.session.execute(insert(Attribute), rows)
    return vms


def stalled(broker, path, token):
    """Asks, and reads only the status."""
    connection = http.client.HTTPConnection("127.0.0.1", broker.settings["port"], timeout=30)
    connection.connect()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
    return connection.getresponse()


@on_both_databases
def test_a_list_in_parts_is_the_list(broker, boot, monkeypatch):
    vms = [boot(f"vm-{number}", attributes={KEY: new_key()}) for number in range(7)]
    eventually(lambda: len(broker.keys(state="approved")) == len(vms))
    monkeypatch.setattr(lists, "ITEMS_AT_ONCE", 2)
    names = [vm.name for vm in vms]
    for field in ("instances", "keys"):
        whole = broker.get(f"/v1/{field}")
        assert ([item["name"] for item in whole[field]], whole["next"]) == (names, None)
        first = broker.get(f"/v1/{field}", limit=5)
        rest = broker.get(f"/v1/{field}", limit=5, cursor=first["next"])
        assert (len(first[field]), len(rest[field]), rest["next"]) == (5, 2, None)
        assert [item["name"] for item in first[field] + rest[field]] == names
        assert len(broker.get(f"/v1/{field}", paged=True)[field]) == 2
        assert broker.get(f"/v1/{field}", name="none")[field] == []


def test_a_list_that_is_cut_never_looks_whole(broker, boot, monkeypatch):
    fill(broker, boot, 3, 1)
    page = listing.page

    def fail_later(db, who, wanted):
        if wanted.cursor:
            raise Unavailable("database_unavailable", "Gone.")
        return page(db, who, wanted)

    monkeypatch.setattr(listing, "page", fail_later)
    with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
        broker.http.get("/v1/instances")


def test_large_lists_take_little_memory(start_broker, boot):
    broker = start_broker(process=True)
    fill(broker, boot, 16, 4)
    before = peak_memory(broker)

    def size(_):
        with broker.http.stream("GET", "/v1/instances") as response:
            return sum(map(len, response.iter_raw()))

    with ThreadPoolExecutor(3) as threads:
        assert min(threads.map(size, range(3))) > 64 * MIB
    assert peak_memory(broker) - before < 100 * MIB


@on_both_databases
def test_slow_readers_hold_up_nobody_and_are_dropped(broker, boot, monkeypatch):
    [vm, *_] = fill(broker, boot, 3, 8)
    monkeypatch.setattr(shares, "MAX_UNSENT_BYTES", 100 * MIB)
    slow = broker.create_token("slow", "read")
    with ExitStack() as stack:
        paths = ["/v1/instances"] * 12 + [path_of(vm)] * 4
        waiting = [stack.enter_context(closing(stalled(broker, path, slow))) for path in paths]
        assert [answer.status for answer in waiting] == [200] * 13 + [503] * 3
        assert broker.client(slow).get("/v1/keys").status_code == 200
        assert len(broker.get("/v1/instances")["instances"]) == 3
        assert len(json.load(waiting[12])["guest_attributes"]["a"]) == 32

    eventually(lambda: broker.client(slow).get(path_of(vm)).status_code == 200)
    monkeypatch.setattr(shares, "MAX_UNSENT_BYTES", MIB)
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.5)
    lone = broker.create_token("lone", "read")
    with closing(stalled(broker, "/v1/instances", lone)) as answer:
        eventually(lambda: broker.client(lone).get(path_of(vm)).status_code == 200)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            answer.read()


@on_both_databases
def test_large_events_come_in_small_batches(broker):
    revisions = emit(broker, 300, value="\x01" * 4096)
    assert len(broker.http.get("/v1/events").content) < 1.1 * MIB
    assert [event["revision"] for event in broker.events()] == revisions
    exported = broker.http.get("/v1/events/export").text.splitlines()
    assert list(map(json.loads, exported)) == broker.events()
