"""A master remembers a ban on a held key, so the broker's records must tell it of the unban."""

from datetime import UTC, datetime, timedelta

from broker.auth import tokens
from broker.keys import actions
from broker.model import Action
from broker.salt.engine.main import KEY_EVENTS
from broker.salt.engine.rules import Decision, decisions_in
from tests.support.broker import KEY, SOURCE, new_key, on_both_databases

pytestmark = on_both_databases


def test_a_master_that_missed_the_unban_takes_the_key(start_broker, boot, folders):
    broker = start_broker(sources=[{**SOURCE, "service_accounts": []}])
    vm = boot(attributes={KEY: new_key()})
    fingerprint = broker.await_key(vm, "held")["fingerprint"]
    broker.act(vm, "ban", fingerprint)
    folders.apply(broker.keys())
    broker.act(vm, "unban", fingerprint)
    broker.restart(sources=[SOURCE])
    key = broker.await_key(vm, "approved")
    assert folders.apply(broker.keys())[key["minion_id"]] == (Decision.of(key), None)


def test_an_unban_through_a_rejected_copy_lets_a_later_vm_in(broker, boot, folders):
    old = boot("old", attributes={KEY: (text := new_key())}, age_seconds=9999)
    fingerprint = broker.await_key(old, "held")["fingerprint"]
    for act in ("ban", "reject", "unban"):
        assert broker.act(old, act, fingerprint).status_code == 200
    key = broker.await_key(boot("new", attributes={KEY: text}), "approved")
    assert key["unbanned_at"] == broker.keys(old)[0]["unbanned_at"] is not None
    for event in broker.events(types=list(KEY_EVENTS)):
        statuses = folders.apply([event["data"]])
    assert statuses[key["minion_id"]] == (Decision.of(key), None)


def test_bans_and_unbans_keep_their_order_when_the_clock_steps_back(broker, boot):
    text = new_key()
    one, other = (boot(name, attributes={KEY: text}, age_seconds=9999) for name in "ab")
    [fingerprint] = {broker.await_key(vm, "held")["fingerprint"] for vm in (one, other)}
    broker.act(other, "reject", fingerprint)

    def act(vm, what, hours):
        address = {"project": vm.project, "zone": vm.zone, "instance_id": vm.instance_id}
        batch = actions.Batch(keys=[{**address, "fingerprint": fingerprint}])
        with broker.open_database() as database, database.write() as tx:
            tx.now = datetime.now(UTC) + timedelta(hours=hours)
            actions.carry_out_at_once(tx, tokens.OWNER, what, batch)
        return broker.keys(vm)[0]

    ban = Decision.of(act(one, Action.BAN, hours=3))
    unban = next(decisions_in(act(other, Action.UNBAN, hours=2)))
    again = act(one, Action.BAN, hours=1)
    assert ban.at < unban.at < Decision.of(again).at
    assert (again["reasons"], again["unbanned_at"]) == (["banned", "too_late"], None)
