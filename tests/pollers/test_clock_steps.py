"""The system's clock is set back or forward under a running broker."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
import time_machine
from sqlalchemy import select

from broker.runtime.clock_steps import ClockSteps
from broker.store import leases, tables
from tests.hooks.endpoints import Hook
from tests.pollers.test_polling import let_listings_pass, reads, source
from tests.support.broker import KEY, STATUS, eventually, new_key, on_both_databases
from tests.support.receiver import LOOPBACK, answer

HOUR = 3600


def last_counted_minute(broker):
    return source(broker)["calls"]["global"]["by_minute"][-1][0]


def step(seconds):
    return time_machine.travel(time.time() + seconds)


@on_both_databases
def test_polling_and_retries_go_on_after_a_step_back(
    start_broker, start_receiver, boot, cloud, caplog, backend
):
    broker = start_broker(webhooks=LOOPBACK)
    hook = Hook(broker, start_receiver(answer(500), answer(500)).url)
    old, job = boot("old", attributes={KEY: new_key()}), boot("job", age_seconds=9999)
    new = boot("new")
    broker.await_key(old, "approved")
    eventually(lambda: (broker.instance(job) or {}).get("read_at") and broker.instance(new))
    hook.until(failures=2)
    with step(-HOUR):
        listings = len(cloud.calls(method="aggregatedList"))
        eventually(lambda: len(cloud.calls(method="aggregatedList")) > listings + 5)
        cloud.delete(old)
        cloud.publish(new, KEY, new_key())
        broker.await_key(new, "approved")
        broker.await_key(old, "revoked")
        hook.until(failures=0, lag=0)
        if backend == "postgresql":  # its own clock, which the broker goes by, stays as it was
            read_at = broker.instance(job)["read_at"]
            eventually(lambda: broker.instance(job)["read_at"] > read_at)
        else:
            eventually(lambda: "the clock was set back" in caplog.text)
            now = datetime.now(UTC) + timedelta(seconds=30)
            eventually(lambda: datetime.fromisoformat(broker.instance(job)["read_at"]) < now)
            eventually(lambda: last_counted_minute(broker) < now.timestamp() + 60)


def test_a_vm_that_stops_after_a_step_back_is_still_read_once_more(start_broker, boot, cloud):
    vm = boot(age_seconds=9999, attributes={STATUS: "ready"})
    broker = start_broker(compute={"settled_seconds": 9999})
    eventually(lambda: (broker.instance(vm) or {}).get("read_at"))
    with step(-HOUR):
        cloud.publish(vm, "job/state", "done")
        cloud.stop(vm)
        eventually(lambda: "job" in broker.instance(vm)["guest_attributes"])
        let_listings_pass(cloud, 8)
        assert len(reads(cloud)) <= 3


def test_an_open_wait_outlasts_a_step_forward(broker, boot, cloud, caplog):
    vm = boot(attributes={STATUS: "ready"})
    eventually(lambda: (broker.instance(vm) or {}).get("read_at"))
    cloud.fault("hang", method="getGuestAttributes")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(broker.wait, "app/n", vm)
        let_listings_pass(cloud, 8)
        with step(HOUR):
            eventually(lambda: "the clock was set forward" in caplog.text)
            cloud.publish(vm, "app/n", "1")
            cloud.clear_faults()
            assert waiting.result().json()["value"] == "1"


@pytest.mark.parametrize("seconds_later", [0, 600])
def test_a_dead_replicas_lease_and_a_silent_master_are_not_kept_alive_by_a_step_back(
    broker, seconds_later
):
    broker.http.put("/v1/masters/salt-1", json={"revision": 0}).raise_for_status()
    broker.stop()
    with broker.open_database() as database:
        with database.write() as tx:
            leases.renew(tx, "dead", ["job"], {})
            tx.session.scalars(select(tables.Master)).one().reported_at -= timedelta(minutes=5)
        with database.write() as tx:
            tx.now += timedelta(seconds=seconds_later - HOUR)
            ClockSteps().correct(tx)
            master = tx.session.scalars(select(tables.Master)).one()
            assert tx.now - master.reported_at >= timedelta(minutes=5)
            tx.now += leases.TERM
            assert [claim.name for claim in leases.renew(tx, "alive", ["job"], {})] == ["job"]
