"""A fleet wait answers only with members that Compute has confirmed since it began."""

import httpx
import pytest

from tests.support.broker import KEY, LABELS, PROJECT, STATUS, ZONE, eventually, new_key
from tests.waits.helpers import problem, saved_waits

# After its first listing, the broker finds nothing by itself.
SLEEPY = {"list_seconds": 600, "settled_seconds": 600}
PAST = "2020-01-01T00:00:00Z"


def names(response):
    return [vm["name"] for vm in response.json()["instances"]]


@pytest.fixture
def three(cloud):
    vms = cloud.create_members(PROJECT, ZONE, "web", "web-v1", 3, labels=LABELS)
    for vm in vms:
        cloud.publish(vm, KEY, new_key())
        cloud.publish(vm, "app/born", "first")
    return vms


@pytest.fixture
def broker(start_broker, three):
    broker = start_broker(compute=SLEEPY)
    eventually(lambda: len(broker.keys(state="approved")) == 3)
    return broker


@pytest.mark.parametrize("selector", [{"label": "salt=minion"}, {"group": "web"}, {}])
def test_re_created_members_are_waited_for(broker, cloud, three, later, selector):
    successors = [cloud.recreate(vm) for vm in three]
    assert names(broker.wait("key", count=3, timeout=0, **selector)) == [vm.name for vm in three]
    waits = [later(broker.wait, what, count=3, **selector) for what in ("key", "app/born")]
    eventually(lambda: all(map(broker.instance, successors)))
    keys = [new_key() for _ in successors]
    for vm, key in zip(successors, keys, strict=True):
        cloud.publish(vm, KEY, key)
        cloud.publish(vm, "app/born", "again")
    answers = [[vm["value"] for vm in wait.result().json()["instances"]] for wait in waits]
    assert answers == [keys, ["again"] * 3]


def test_a_deleted_member_is_left_out_even_past_until(broker, cloud, three):
    cloud.delete(three[0])
    for count in (0, 2):
        assert names(broker.wait("key", count=count, until=PAST)) == [vm.name for vm in three[1:]]
    assert problem(broker.wait("key", count=3, until=PAST)) == (408, "timeout")


def test_a_member_counts_by_its_labels_of_now(broker, cloud, three):
    cloud.relabel(three[0], {**LABELS, "tier": "web"})
    cloud.relabel(three[1], {})
    assert names(broker.wait("key", count=1)) == [three[0].name, three[2].name]


def test_while_compute_fails_no_member_is_confirmed(broker, cloud, later):
    cloud.fault(status=503)
    late = broker.wait("key", count=3, timeout=1).json()
    assert [vm["code"] for vm in late["pending"]] == ["unconfirmed"] * 3
    waiting = later(broker.wait, "key", count=3)
    eventually(lambda: saved_waits(broker))
    cloud.clear_faults()
    assert len(names(waiting.result())) == 3


def test_many_waits_share_their_calls(broker, cloud, later):
    cloud.configure(latency=1.5)
    before = len(cloud.calls(method="aggregatedList"))
    waits = [later(broker.wait, "key", count=1, timeout=100 + n) for n in range(40)]
    assert [len(names(wait.result())) for wait in waits] == [3] * 40
    assert len(cloud.calls(method="aggregatedList")) - before < 10


def test_a_settled_member_that_a_wait_lacks_is_read_at_once(broker, cloud, three, later):
    waiting = later(broker.wait, "app/late", count=3)
    for vm in three:
        cloud.publish(vm, "app/late", vm.name)
    assert names(waiting.result()) == [vm.name for vm in three]


def test_a_gate_that_was_passed_takes_the_fleet_as_it_is(broker, cloud, three):
    assert problem(broker.wait("key", count=4, gate="a", timeout=0.5)) == (408, "timeout")
    assert len(names(broker.wait("key", count=3, gate="a"))) == 3
    cloud.delete(three[0])
    assert len(names(broker.wait("key", count=3, gate="a"))) == 2
    # Neither another gate, another question, nor a return to the first question is let through.
    for gate, count in (("b", 3), ("a", 4), ("a", 3)):
        assert problem(broker.wait("key", count=count, gate=gate, timeout=0.5)) == (408, "timeout")


def test_too_many_failed_members_end_the_wait(broker, cloud, three, later):
    waiting = later(broker.wait, "app/never", count=3, max_failed=1)
    cloud.stop(three[2])
    cloud.publish(three[0], STATUS, "failed: no disk")
    eventually(lambda: broker.instance(three[0])["stage"] == "failed")
    assert not waiting.done()
    cloud.publish(three[1], STATUS, "failed: no network")
    assert problem(waiting.result()) == (424, "fleet_failed")
    assert "no disk" in waiting.result().json()["detail"]
    assert [vm["name"] for vm in waiting.result().json()["pending"]] == [
        vm.name for vm in three[:2]
    ]

    # Failures that were since fixed or deleted don't end the next wait.
    cloud.publish(three[0], STATUS, "ready")
    cloud.delete(three[1])
    assert problem(broker.wait("app/never", count=3, max_failed=0, timeout=2)) == (408, "timeout")


def test_a_fleet_whose_names_are_like_the_others_is_confirmed_without_listing_those(
    start_broker, boot, cloud
):
    for n in range(60):
        boot(f"vm-{n}", group="odd" if n % 2 else "even", attributes={STATUS: "ready"})
    broker = start_broker(compute=SLEEPY)
    eventually(lambda: len(broker.get("/v1/instances", stage="ready")["instances"]) == 60)
    assert len(names(broker.wait("ready", group="odd", count=30))) == 30
    filters = [httpx.QueryParams(c.query)["filter"] for c in cloud.calls(method="aggregatedList")]
    asked = next(each for each in filters if "name" in each and "labels" in each)
    assert "vm-59" in asked
    assert "vm-58" not in asked
