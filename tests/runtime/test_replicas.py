"""Several brokers on one real PostgreSQL. `soak/replicas.py` kills and freezes them."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psycopg
import pytest

from broker.auth import tokens
from broker.config import Settings
from broker.errors import Unavailable
from broker.store import leases
from broker.store.database import Database
from tests.support.broker import KEY, SOURCE, eventually, new_key

PROJECTS = ("acme-a", "acme-b")
SOURCES = [{**SOURCE, "project": project} for project in PROJECTS]
# Nothing is found in a test's time unless it is asked for.
SLEEPY = {"speed": 1, "list_seconds": 600}


@pytest.fixture
def backend():
    return "postgresql"


@pytest.fixture(autouse=True)
def _quick_leases(monkeypatch):
    monkeypatch.setattr("broker.runtime.jobs.RENEW_SECONDS", 0.2)


def pollers(broker):
    return [source["polled_by"] for source in broker.get("/v1/sources")["sources"]]


def await_listing(broker):
    eventually(lambda: all(source["listed_at"] for source in broker.get("/v1/sources")["sources"]))


def test_replicas_that_start_together_migrate_once(database_url):
    together = threading.Barrier(4)

    def start(_):
        together.wait()
        with Database(Settings(database=database_url)) as database, database.read() as db:
            return db.revision

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(start, range(4))) == [0] * 4


def test_a_replica_that_polls_nothing_serves_waits_and_prompts(start_broker, boot):
    polling = start_broker(compute=SLEEPY)
    await_listing(polling)
    before, other = pollers(polling), start_broker(compute=SLEEPY)

    key = new_key().strip()
    assert other.wait("key", boot("waited", attributes={KEY: key})).json()["value"].strip() == key
    vm = boot("refreshed", attributes={KEY: new_key()})
    refresh = {"project": vm.project, "zone": vm.zone, "name": vm.name}
    assert other.http.post("/v1/refresh", json=refresh).status_code == 202
    other.await_key(vm, "approved")
    assert other.wait("key", boot("unlabelled", labels={})).json()["code"] == "not_selected"
    assert pollers(other) == before


def test_projects_spread_and_move_with_the_waits_on_them(start_broker, boot, cloud):
    first = start_broker(sources=SOURCES)
    await_listing(first)
    second = start_broker(sources=SOURCES)
    eventually(lambda: len(set(pollers(first)) - {None}) == 2)

    vms = [boot(project=project) for project in PROJECTS]
    with ThreadPoolExecutor() as threads:
        waits = [threads.submit(second.wait, "key", vm) for vm in vms]
        eventually(lambda: "broker_open_waits 2" in second.http.get("/metrics").text)
        first.stop()
        for vm in vms:
            cloud.publish(vm, KEY, new_key())
        assert [wait.result().status_code for wait in waits] == [200, 200]
    assert len(set(pollers(second))) == 1
    told = Counter(event["type"] for event in second.events())
    assert told == {"instance.discovered": 2, "attribute.set": 2, "key.approved": 2}


def test_a_holder_that_has_not_noticed_a_takeover_writes_nothing(
    start_broker, boot, database_url, monkeypatch
):
    monkeypatch.setattr("broker.runtime.jobs.RENEW_SECONDS", 600)
    monkeypatch.setattr("broker.store.leases.TERM", timedelta(seconds=600))
    refused, check = [], leases.check

    def noting_refusals(tx, claim):
        try:
            check(tx, claim)
        except leases.LeaseLost:
            refused.append(claim.name)
            raise

    monkeypatch.setattr(leases, "check", noting_refusals)
    broker = start_broker(compute=SLEEPY)
    await_listing(broker)
    with psycopg.connect(database_url) as sql:
        sql.execute("LOCK TABLE head; UPDATE leases SET replica = 'another', epoch = epoch + 1")
    vm = boot(attributes={KEY: new_key()})
    broker.http.post("/v1/refresh", json={"project": vm.project, "zone": vm.zone, "name": vm.name})
    eventually(lambda: leases.polling(vm.project) in refused)
    assert broker.events() == []


def test_a_revoked_token_fails_on_every_replica(start_broker):
    replicas = [start_broker() for _ in range(2)]
    token = replicas[0].create_token("leaked", "read")
    clients = [replica.client(token) for replica in replicas]
    assert [client.get("/v1/keys").status_code for client in clients] == [200, 200]
    assert replicas[0].http.delete("/v1/tokens/leaked").status_code == 204
    assert clients[0].get("/v1/keys").status_code == 401
    eventually(lambda: clients[1].get("/v1/keys").status_code == 401)


def test_a_frozen_writer_loses_the_lock_and_its_write(database_url):
    def create(tx, name):
        tokens.create(tx, tokens.OWNER, tokens.NewToken(name=name, scope="read"))
        tx.session.flush()

    with Database(Settings(database=database_url)) as database:
        with pytest.raises(Unavailable), database.write() as frozen:
            create(frozen, "stale")
            with database.write() as tx:
                create(tx, "live")
        with database.read() as db:
            assert [token["name"] for token in tokens.describe(db, tokens.OWNER)] == ["live"]


def test_a_read_only_database_refuses_writes_with_503(database_url):
    with Database(Settings(database=database_url)) as database:
        with psycopg.connect(database_url, autocommit=True) as sql:
            sql.execute(f"ALTER DATABASE {sql.info.dbname} SET default_transaction_read_only = on")
        database.close()
        with pytest.raises(Unavailable, match="read-only"), database.write() as tx:
            tokens.create(tx, tokens.OWNER, tokens.NewToken(name="ci", scope="read"))
