"""SIGTERM ends the broker cleanly, whatever hangs; `kill -9` loses and repeats nothing."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pytest

from soak.churn import ZONES
from soak.witnesses import repeats
from tests.support.broker import KEY, LABELS, PROJECT, eventually, new_key, on_both_databases

on_postgresql = pytest.mark.parametrize("backend", ["postgresql"])


def stops_cleanly(broker):
    status, log = broker.stop(), broker.log.read_text()
    assert (status, "Traceback" in log) == (0, False), log
    return log


@contextmanager
def frozen(url):
    """The server's processes stand still, so that calls neither fail nor return."""
    with psycopg.connect(url) as sql:
        [[postmaster]] = sql.execute("SELECT split_part(pg_read_file('postmaster.pid'), E'\\n', 1)")
    pids = [int(postmaster)]
    os.kill(pids[0], signal.SIGSTOP)
    eventually(lambda: "(stopped)" in Path(f"/proc/{pids[0]}/status").read_text())
    # All its children, as pg_stat_activity doesn't show one that is just starting.
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            if f"\nPPid:\t{pids[0]}\n" in status.read_text():
                pids.append(int(status.parent.name))
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        yield
    finally:
        for pid in reversed(pids):
            os.kill(pid, signal.SIGCONT)


@pytest.mark.slow
def test_open_waits_are_answered_although_compute_hangs(start_broker, boot, cloud):
    vm, broker = boot(), start_broker(process=True)
    eventually(lambda: broker.instance(vm))
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(broker.wait, "key", vm)
        eventually(lambda: "broker_open_waits 1" in broker.http.get("/metrics").text)
        cloud.fault("hang", method="aggregatedList")
        eventually(lambda: cloud.calls(method="aggregatedList")[-1].status is None)
        log = stops_cleanly(broker)
        assert (waiting.result().status_code, waiting.result().json()["code"]) == (503, "stopping")
    assert broker.token not in log


@on_postgresql
def test_it_stops_while_the_database_is_down(start_broker, database_url, postgres):
    broker = start_broker(process=True, database=database_url.replace("@", ":hunter2@"))
    postgres.stop()
    try:
        eventually(lambda: "jobs paused" in broker.log.read_text())
        refusal = broker.http.get("/v1/keys")
        assert refusal.status_code == 503
        assert "hunter2" not in refusal.text + stops_cleanly(broker)
    finally:
        postgres.start()


@pytest.mark.slow
@on_postgresql
def test_it_stops_while_the_database_hangs(start_broker, database_url):
    broker = start_broker(process=True)
    with frozen(database_url):
        assert broker.http.get("/v1/keys").status_code == 503
        stops_cleanly(broker)


@on_postgresql
def test_a_database_that_hangs_gives_503_until_it_answers(broker, boot, database_url, monkeypatch):
    monkeypatch.setattr("broker.runtime.runtime.SILENT_SECONDS", 1)
    with frozen(database_url):
        assert broker.http.get("/v1/keys").json()["code"] == "database_unavailable"
        assert broker.http.get("/readyz").status_code == 503
    monkeypatch.undo()
    eventually(lambda: broker.http.get("/readyz").is_success)
    broker.await_key(boot(attributes={KEY: new_key()}), "approved")


@pytest.mark.slow
@on_both_databases
def test_a_kill_amid_1200_booting_vms_loses_and_repeats_nothing(start_broker, cloud):
    keys = {f"vm-{number}": new_key().strip() for number in range(1200)}
    cloud.create_many(
        {"project": PROJECT, "zone": ZONES[number % 3], "name": name, "labels": LABELS}
        | {"attributes": {KEY: key, "bootstrap/status": "ready"}}
        for number, (name, key) in enumerate(keys.items())
    )
    compute = {"speed": 1, "calls_per_minute": 10_000, "list_seconds": 2, "settled_seconds": 300}
    broker = start_broker(process=True, compute=compute)

    def approved(after=0):
        return broker.get("/v1/events", types="key.approved", after=after, wait=30, limit=200)

    eventually(lambda: len(approved()["events"]) == 200, 120)
    before = broker.get("/v1/events", after=approved()["revision"] - 500)["events"]
    broker.kill()
    broker.start()

    assert broker.wait("key", count=1200, timeout=85).status_code == 200
    assert {key["name"]: key["public_key"].strip() for key in broker.keys()} == keys
    feed = broker.events()
    assert [event["revision"] for event in feed] == list(range(1, 1200 * 4 + 1))
    assert repeats(feed) == []
    assert feed[before[0]["revision"] - 1 :][: len(before)] == before
