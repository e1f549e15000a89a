"""History goes; what later decisions turn on stays."""

from datetime import timedelta

import pytest
from sqlalchemy import select, update

from broker.instances import outages
from broker.runtime import pruning
from broker.store.tables import Attribute, Event, Head, Instance, Outage
from tests.store.samples import WEBHOOKS
from tests.support.broker import KEY, PROJECT, eventually, free_port, new_key, on_both_databases

pytestmark = on_both_databases


@pytest.fixture
def broker(start_broker, monkeypatch):
    monkeypatch.setattr(pruning, "ROWS_AT_ONCE", 3)
    monkeypatch.setattr(pruning, "INSTANCES_AT_ONCE", 2)
    monkeypatch.setattr("broker.runtime.housekeeping.EVERY_SECONDS", 0.1)
    monkeypatch.setattr("broker.runtime.housekeeping.PRUNE_EVERY_ROUNDS", 1)
    return start_broker(webhooks=WEBHOOKS)


def backdate(broker, column, condition, days=31):
    with broker.open_database() as database, database.write() as tx:
        then = tx.now - timedelta(days=days)
        tx.session.execute(update(column.class_).where(condition).values({column: then}))


def stored(broker, query):
    with broker.open_database() as database, database.read() as db:
        return db.session.scalars(query).all()


def oldest(broker):
    return stored(broker, select(Head.pruned_revision))[0]


def make_events(broker, boot, name):
    attributes = {KEY: new_key(), **{f"app/{number}": "x" for number in range(7)}}
    return broker.await_key(boot(name, attributes=attributes), "approved")["revision"]


def test_old_events_go_from_the_old_end_only(broker, boot):
    newest = make_events(broker, boot, "web-1")
    backdate(broker, Event.timestamp, Event.revision == 8, days=29)
    backdate(broker, Event.timestamp, Event.revision != 8)

    eventually(lambda: oldest(broker) == 7)
    assert [e["revision"] for e in broker.get("/v1/events")["events"]] == [*range(8, newest + 1)]
    gone = broker.http.get("/v1/events", params={"after": 6})
    assert (gone.status_code, gone.json()["oldest"]) == (410, 7)


def test_an_enabled_endpoint_holds_history_back(broker, boot):
    # Adding the endpoint is one more event, which its cursor passes.
    cursor = make_events(broker, boot, "web-1") + 1
    nobody = f"http://127.0.0.1:{free_port()}"
    endpoint = broker.http.post("/v1/webhooks", json={"url": nobody}).json()
    newest = make_events(broker, boot, "web-2")
    backdate(broker, Event.timestamp, Event.revision > 0)

    eventually(lambda: oldest(broker) == cursor)
    attempts = f"/v1/webhooks/{endpoint['id']}/attempts"
    tried = len(broker.get(attempts)["attempts"])
    eventually(lambda: len(broker.get(attempts)["attempts"]) > tried)
    assert oldest(broker) == cursor

    broker.http.post(f"/v1/webhooks/{endpoint['id']}/pause").raise_for_status()
    eventually(lambda: oldest(broker) == newest)
    assert make_events(broker, boot, "web-3") > newest


def test_long_gone_vms_go_but_bans_and_approvals_still_count(broker, boot, cloud):
    keys = {name: new_key() for name in ("approved", "banned", "rejected", "held", "lately")}
    vms, prints = {}, {}
    for name, key in keys.items():
        age, state = (0, "approved") if name == "approved" else (86_400, "held")
        vms[name] = boot(name, attributes={KEY: key}, age_seconds=age)
        prints[name] = broker.await_key(vms[name], state)["fingerprint"]
    broker.act(vms["banned"], "ban", prints["banned"]).raise_for_status()
    broker.act(vms["rejected"], "reject", prints["rejected"]).raise_for_status()
    for vm in vms.values():
        cloud.delete(vm)
    eventually(lambda: not broker.get("/v1/instances")["instances"])
    backdate(broker, Instance.gone_at, Instance.name != "lately")

    with_attributes = select(Instance.name).join(Attribute)
    eventually(lambda: stored(broker, with_attributes) == ["lately"])
    assert set(stored(broker, select(Instance.name))) == keys.keys() - {"held"}
    for name, reason in (("approved", "duplicate_key"), ("banned", "banned")):
        copycat = boot(f"copy-of-{name}", attributes={KEY: keys[name]})
        assert broker.await_key(copycat, "held")["reasons"] == [reason]
    assert broker.act(vms["banned"], "unban", prints["banned"]).is_success


def test_an_outage_stays_while_it_could_make_a_key_timely(broker):
    with broker.open_database() as database, database.write() as tx:
        for extent in ("a", "b", "c", "d", "recent"):
            outages.add(tx, PROJECT, extent, tx.now - timedelta(days=40))
    backdate(broker, Outage.ended_at, Outage.extent == "recent", days=30.01)
    backdate(broker, Outage.ended_at, Outage.extent.in_(["a", "b", "c", "d"]))
    made_here = select(Outage.extent).where(Outage.extent != "")
    eventually(lambda: stored(broker, made_here) == ["recent"])
