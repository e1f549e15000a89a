"""A value that the broker can't keep up to date is never given as a success."""

import os
import subprocess
from datetime import timedelta

import pytest
from sqlalchemy import select

from broker.store.tables import Instance
from broker.waits import targets
from tests.support.broker import COMMAND, STATUS, eventually, path_of
from tests.waits.helpers import problem


def grow_too_large(broker, cloud, vm):
    cloud.publish(vm, "more/one", "")
    eventually(lambda: broker.instance(vm)["flags"] == ["oversized"])


def lose_its_labels(broker, cloud, vm):
    cloud.relabel(vm, {})
    eventually(lambda: broker.instance(vm)["stage"] == "not_selected")


def stay_unreadable(broker, cloud, vm):
    cloud.fault(method="getGuestAttributes", status=503)
    eventually(lambda: broker.instance(vm)["read_fault"])
    assert broker.http.get(f"{path_of(vm)}/attributes/app/n").text == "1"
    broker.stop()  # or a good read that is stored late would seem newer than the fault
    with broker.open_database() as database, database.write() as tx:
        tx.session.scalar(select(Instance)).unreadable_since -= timedelta(minutes=6)
    broker.start()


@pytest.mark.parametrize(
    ("befall", "code"),
    [(grow_too_large, "oversized"), (lose_its_labels, "stale"), (stay_unreadable, "stale")],
)
def test_an_old_value_is_refused_everywhere(broker, boot, cloud, befall, code):
    vm = boot(attributes={"app/n": "1", **{f"more/{n}": "" for n in range(999)}})
    assert broker.wait("app/n", vm).json()["value"] == "1"
    befall(broker, cloud, vm)
    cloud.publish(vm, "app/n", "2")

    assert problem(broker.http.get(f"{path_of(vm)}/attributes/app/n")) == (409, code)
    for what in ("app/n", "app/"):
        assert broker.wait(what, vm, instance_id=vm.instance_id, timeout=0).status_code == 408
        assert broker.wait(what, count=1, timeout=0).status_code == 408
    environment = os.environ | {"BROKER_URL": broker.url, "BROKER_TOKEN": broker.token}
    got = subprocess.run([COMMAND, "get", vm.name, "app/n"], env=environment, capture_output=True)
    assert got.returncode and not got.stdout


def test_an_answer_past_the_limit_is_refused(broker, boot, monkeypatch):
    monkeypatch.setattr(targets, "MAX_ANSWER_MIB", 1)
    for name in "abcde":
        boot(name, attributes={"app/large": "x" * 2**18, STATUS: "ready"})
    assert broker.wait(STATUS, count=5).status_code == 200
    for query in ({"what": "app/"}, {"what": "ready", "include": "attributes"}):
        assert problem(broker.wait(**query, count=5)) == (422, "answer_too_large")
