"""Events arrive signed and in order, whatever becomes of the receiver or the broker."""

import threading
import time
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from standardwebhooks import WebhookVerificationError

from broker.events.types import EventType
from broker.hooks import retries
from tests.hooks.endpoints import DATABASES, OTHER, TWO_PROJECTS, Hook, prune
from tests.support.broker import KEY, eventually, new_key, on_both_databases
from tests.support.receiver import LOOPBACK, answer, emit, hang


@on_both_databases
def test_a_vms_life_arrives_signed_and_as_the_feed_has_it(broker, receiver, boot, cloud):
    emit(broker)
    hook = Hook(broker, receiver.url)
    earlier = len(broker.events())
    vm = boot(attributes={KEY: new_key(), "app/motd": "<b>\x1b[2J\r\nżółć"})
    broker.await_key(vm, "approved")
    cloud.delete(vm)
    broker.await_key(vm, "revoked")

    expected = broker.events()[earlier:]
    deliveries = receiver.await_deliveries(len(expected))
    assert [delivery.verify(hook.secret) for delivery in deliveries] == expected
    assert [d.headers["webhook-id"] for d in deliveries] == [event["id"] for event in expected]
    assert {"key.approved", "key.revoked"} < {event["type"] for event in expected}
    assert len(receiver.connections) == 1
    assert hook.until(lag=0)["behind_since"] is None


def test_filters_pass_only_their_events_and_the_cursor_passes_the_rest(
    start_broker, start_receiver
):
    broker = start_broker(webhooks=LOOPBACK, sources=[*TWO_PROJECTS, DATABASES])
    filters = [{"types": ["key.held"]}, {"sources": ["databases"]}, {"projects": [OTHER]}]
    receivers = [start_receiver() for _ in filters]
    hooks = [Hook(broker, r.url, **fields) for r, fields in zip(receivers, filters, strict=True)]
    expected = [
        emit(broker, kind=EventType.KEY_HELD),
        emit(broker, source="databases"),
        emit(broker, project=OTHER),
    ]
    [last] = emit(broker)

    for hook in hooks:
        hook.until(cursor=last)
    assert [receiver.revisions for receiver in receivers] == expected


@pytest.mark.slow
@on_both_databases
def test_nothing_is_lost_with_the_receiver_down_and_the_broker_killed(
    start_broker, receiver, boot, cloud
):
    broker = start_broker(process=True, webhooks=LOOPBACK)
    hook = Hook(broker, receiver.url.replace("//", "//ops:hunter2@") + "?key=hunter2")
    receiver.stop()
    vm = boot(attributes={KEY: new_key()})
    broker.await_key(vm, "approved")
    eventually(lambda: hook.view()["failures"])
    emit(broker, 30)

    # It comes back, takes a few events, and is in the middle of one when the broker dies.
    receiver.replies.extend([*[answer(204)] * 10, hang])
    receiver.start()
    hook.do("resume")
    receiver.await_deliveries(11)
    broker.kill()
    receiver.stop()
    cloud.delete(vm)
    broker.start()
    broker.await_key(vm, "revoked")
    receiver.start()

    expected = [event for event in broker.events() if event["type"] != "webhook.changed"]
    hook.until(cursor=expected[-1]["revision"])
    events = [delivery.verify(hook.secret) for delivery in receiver.deliveries]
    assert events[:11] == expected[:11]
    assert events[11] in expected[:11]
    assert events[11:] == expected[expected.index(events[11]) :]
    log = broker.log.read_text()
    assert "webhook failing" in log
    assert "hunter2" not in log
    assert hook.secret.removeprefix("whsec_") not in log


def test_a_restart_repeats_nothing_that_was_taken(broker, start_receiver):
    receiver = start_receiver(answer(204), answer(204), hang)
    hook = Hook(broker, receiver.url)
    a, b, c, d = emit(broker, 4)
    receiver.await_deliveries(3)
    broker.restart()
    hook.until(cursor=d)
    assert receiver.revisions == [a, b, c, c, d]


@pytest.mark.parametrize("backend", ["postgresql"])
def test_replicas_send_each_event_once_and_take_over(start_broker, receiver):
    first, second = start_broker(webhooks=LOOPBACK), start_broker(webhooks=LOOPBACK)
    hook = Hook(second, receiver.url)
    before = emit(second, 5)
    hook.until(cursor=before[-1])
    first.stop()
    after = emit(second, 5)
    hook.until(cursor=after[-1])
    assert receiver.revisions == before + after


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["postgresql"])
def test_delivery_goes_on_after_the_database_was_down(broker, start_receiver, postgres):
    down = threading.Event()
    receiver = start_receiver(lambda handler: down.wait(30) and answer(204)(handler))
    hook = Hook(broker, receiver.url)
    before = emit(broker, 3)
    receiver.await_deliveries(1)
    postgres.stop()
    try:
        down.set()
        assert broker.http.get(hook.path).status_code == 503
        eventually(lambda: broker.http.get("/readyz").status_code == 503)
    finally:
        postgres.start()
    [after] = emit(broker)
    hook.until(cursor=after)
    assert list(dict.fromkeys(receiver.revisions)) == [*before, after]


@on_both_databases
def test_a_failed_event_is_retried_before_any_later_one(broker, start_receiver):
    receiver = start_receiver(answer(200), answer(500))
    hook = Hook(broker, receiver.url)
    a, b, c = emit(broker, 3)

    view = hook.until(cursor=c)
    assert receiver.revisions == [a, b, b, c]
    assert (view["failures"], view["problem"], view["retry_at"]) == (0, None, None)
    log = [(a["revision"], a["status"], a["ok"]) for a in hook.attempts()]
    assert log == [(c, 204, True), (b, 204, True), (b, 500, False), (a, 200, True)]
    assert [a["error"] for a in hook.attempts(failed=True)] == ["The receiver answered 500."]


def test_retry_after_is_heeded_until_an_operator_resumes(broker, start_receiver):
    in_an_hour = format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)
    for asked, seconds in [(3600, 3600), (in_an_hour, 3600), ("9" * 5000, 86_400)]:
        receiver = start_receiver(answer(429, retry_after=asked))
        hook = Hook(broker, receiver.url)
        [revision] = emit(broker)
        retry_at = datetime.fromisoformat(hook.until(failures=1)["retry_at"])
        assert retry_at.timestamp() - time.time() == pytest.approx(seconds, abs=120)
        assert receiver.revisions == [revision]
        hook.do("resume")
        hook.until(lag=0)


@given(st.integers(1, 10**6))
def test_retries_back_off_from_a_second_to_five_minutes(failures):
    most = ([1, 2, 4, 8, 16, 32, 64, 128, 256][failures - 1 :] or [300])[0]
    assert 0.79 * most <= retries.delay(failures, 0).total_seconds() <= most


def test_410_disables_and_resuming_goes_on_where_it_stopped(broker, start_receiver):
    receiver = start_receiver(answer(204), answer(410))
    hook = Hook(broker, receiver.url)
    a, b, c = emit(broker, 3)
    view = hook.until(state="disabled")
    assert (view["cursor"], view["lag"]) == (a, 2)
    assert "410" in view["problem"]

    hook.do("resume")
    hook.until(lag=0, state="enabled", problem=None)
    assert receiver.revisions == [a, b, b, c]


def test_three_days_of_failure_disable_an_endpoint(broker, start_receiver):
    hook = Hook(broker, start_receiver(otherwise=answer(503, retry_after=600)).url)
    emit(broker)
    hook.until(failures=1)
    hook.backdate(failing_since=datetime.now(UTC) - timedelta(hours=71), retry_at=None)
    hook.until(failures=2, state="enabled")
    hook.backdate(failing_since=datetime.now(UTC) - timedelta(hours=72), retry_at=None)
    hook.until(state="disabled", problem="It failed for 3 days. The receiver answered 503.")


def test_a_hanging_endpoint_holds_up_no_other(broker, start_receiver):
    stuck = start_receiver(otherwise=hang)
    hanging = [Hook(broker, stuck.url) for _ in range(12)]
    healthy = Hook(broker, start_receiver().url)
    emit(broker)
    stuck.await_deliveries(12)
    healthy.until(cursor=emit(broker, 20)[-1], health="ok")
    assert [hook.attempts() for hook in hanging] == [[]] * 12
    assert "not answered" in hanging[0].until(health="stalled")["problem"]


@on_both_databases
def test_a_replay_wins_over_a_delivery_under_way(broker, start_receiver):
    replayed = threading.Event()
    receiver = start_receiver(answer(204), lambda h: replayed.wait(30) and answer(204)(h))
    hook = Hook(broker, receiver.url)
    a, b, c = emit(broker, 3)
    receiver.await_deliveries(2)
    hook.do("replay", after=0)
    replayed.set()
    hook.until(lag=0)
    assert receiver.revisions == [a, b, a, b, c]


def test_a_gap_in_the_history_disables_rather_than_skips(broker, start_receiver):
    receiver = start_receiver(answer(503, retry_after=600))
    hook = Hook(broker, receiver.url)
    a, b, _ = emit(broker, 3)
    hook.until(failures=1)
    prune(broker, b)
    hook.backdate(retry_at=None)
    assert f"can't go on from {a - 1}" in hook.until(state="disabled", cursor=a - 1)["problem"]
    assert receiver.revisions == [a]


def test_both_secrets_sign_for_a_day_after_rotation(broker, receiver):
    hook = Hook(broker, receiver.url)
    rotated = hook.do("rotate")
    until = datetime.fromisoformat(rotated["old_secret_until"])
    assert until.timestamp() - time.time() == pytest.approx(86_400, abs=120)
    emit(broker)
    [during] = receiver.await_deliveries(1)
    assert during.verify(hook.secret) == during.verify(rotated["secret"])

    hook.until(lag=0)
    hook.backdate(old_secret_until=datetime.now(UTC))
    [last] = emit(broker)
    _, after = receiver.await_deliveries(2)
    assert after.verify(rotated["secret"])["revision"] == last
    with pytest.raises(WebhookVerificationError):
        after.verify(hook.secret)
