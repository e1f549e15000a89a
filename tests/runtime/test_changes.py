"""A write tells every process what it changed, without the writing code having to say so."""

from datetime import timedelta

import pytest
from sqlalchemy import select

from broker.runtime import changes
from broker.store.tables import Attribute, Instance, Token
from tests.support.broker import KEY, new_key


@pytest.fixture
def changed_by(broker, boot):
    """Runs `change(tx, vm)` on a database with one running VM, and gives what others learn."""
    broker.await_key(boot(attributes={KEY: new_key()}), "approved")
    broker.stop()

    def changed_by(change):
        with broker.open_database() as database:
            with database.read() as db:
                seen = changes.since(db, None).serial
            with database.write() as tx:
                change(tx, tx.session.scalar(select(Instance)))
            with database.read() as db:
                return changes.since(db, seen)

    return changed_by


@pytest.mark.parametrize(
    "change",
    [
        lambda tx, vm: setattr(vm, "internal_ip", "10.0.0.99"),
        lambda tx, vm: setattr(*vm.keys.values(), "installed", True),
        lambda tx, vm: vm.keys.clear(),
        lambda tx, vm: tx.session.add(Attribute(ref=vm.ref, path="app/n", value="1")),
        lambda tx, vm: tx.session.delete(tx.session.get(Attribute, (vm.ref, KEY))),
    ],
)
def test_a_change_to_any_row_of_a_vm_names_that_vm(changed_by, change):
    learnt = changed_by(change)
    assert [vm.name for vm in learnt.vms] == ["web-1"]
    assert not learnt.touch(Token)


def test_a_renamed_vm_is_named_both_ways(changed_by):
    learnt = changed_by(lambda tx, vm: setattr(vm, "name", "web-2"))
    assert {vm.name for vm in learnt.vms} == {"web-1", "web-2"}


def test_a_routine_read_or_an_equal_value_wakes_nobody(changed_by):
    assert changed_by(lambda tx, vm: setattr(vm, "read_at", tx.now + timedelta(1))) is None
    assert changed_by(lambda tx, vm: setattr(vm, "labels", dict(vm.labels))) is None
