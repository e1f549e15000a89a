"""A filter by source after that source is renamed or removed."""

from tests.hooks.endpoints import DATABASES, Hook
from tests.support.broker import KEY, SOURCE, eventually, new_key, on_both_databases
from tests.support.receiver import LOOPBACK, emit

WEB = {**SOURCE, "name": "web"}


@on_both_databases
def test_filters_follow_a_renamed_source(start_broker, receiver, boot, cloud):
    broker = start_broker(webhooks=LOOPBACK, sources=[WEB, DATABASES])
    hook = Hook(broker, receiver.url, sources=["web"], types=["key.revoked"])
    vm = boot(attributes={KEY: new_key()})
    approved = broker.await_key(vm, "approved")["revision"]

    broker.restart(sources=[{**WEB, "name": "frontend"}, DATABASES])
    eventually(lambda: broker.instance(vm)["source"] == "frontend")
    emit(broker, 1, "key.revoked", source="databases")
    cloud.delete(vm)
    revoked = broker.await_key(vm, "revoked")["revision"]

    hook.until(lag=0, health="ok", sources=["frontend"])
    assert receiver.revisions == [revoked]
    # A reader that was away meanwhile must change its filter, and then misses nothing.
    assert broker.http.get("/v1/events?source=web").json()["code"] == "unknown_source"
    assert {approved, revoked} <= {event["revision"] for event in broker.events(source="frontend")}


def test_an_endpoint_says_that_its_source_is_gone_and_still_gets_revocations(
    start_broker, receiver
):
    broker = start_broker(webhooks=LOOPBACK, sources=[WEB, DATABASES])
    hook = Hook(broker, receiver.url, sources=["web"])
    hook.until(cursor=broker.events()[-1]["revision"])
    broker.restart(sources=[DATABASES])

    own = emit(broker, 1, "instance.deleted", source="web")
    moved = emit(broker, 1, "key.revoked", source="databases")
    emit(broker, 1, "key.approved", source="databases")
    emit(broker, 1, "key.revoked", project="elsewhere")

    assert "no longer have the source web" in hook.until(lag=0, health="degraded")["problem"]
    assert receiver.revisions == own + moved
    assert f'broker_webhook_degraded{{webhook="{hook.id}"}} 1' in broker.http.get("/metrics").text
    assert broker.http.patch(hook.path, json={"sources": ["databases"]}).json()["health"] == "ok"
