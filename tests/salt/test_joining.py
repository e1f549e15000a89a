"""Real minions join real masters and apply highstates, and the broker learns of it."""

import shutil

import pytest

from tests.salt.sites import QUICK_VERSIONS, Site, fingerprint, id_of
from tests.support.broker import KEY, STATUS, path_of
from tests.support.salt import Minion, eventually

FAILS = "fine: test.succeed_with_changes\nmigrate: {test.fail_without_changes: [comment: secret]}"
PASSES = "fine: test.succeed_with_changes"


@pytest.fixture(scope="module", params=QUICK_VERSIONS)
def site(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with Site(folder) as site:
        site.states = folder / "states"
        site.states.mkdir()
        roots = {"base": [str(site.states)]}
        site.salt = site.master(request.param, file_roots=roots).start()
        site.report(site.salt)
        yield site


def approved_minion(site, minion_id=None, **settings):
    """Not yet started, on a VM whose script has finished."""
    vm = site.vm(attributes={STATUS: "ready"})
    minion = Minion(site.salt, minion_id or id_of(vm), **settings)
    site.cloud.publish(vm, KEY, minion.public_key)
    site.broker.await_key(vm, "approved")
    await_stage(site, vm, "not_joined")
    return vm, minion


def await_stage(site, vm, stage):
    eventually(lambda: site.broker.instance(vm)["stage"] == stage)


def results(site, vm):
    events = site.broker.events(types="minion.highstate")
    return [event["data"] for event in events if event["data"]["instance_id"] == vm.instance_id]


def test_only_a_minion_with_the_private_key_joins_and_others_leave_hints(site):
    def warnings(vm):
        return " ".join(site.broker.get(f"{path_of(vm)}/why")["warnings"])

    (vm, minion), (misnamed_vm, misnamed) = approved_minion(site), approved_minion(site, "host")
    with minion, misnamed, Minion(site.salt, minion.id) as stranger:
        assert not stranger.signs_in()
        eventually(lambda: f"another key, {fingerprint(stranger.public_key)}" in warnings(vm))
        # Anyone can copy the public key, and the master then fires `salt/auth` with `accept`.
        shutil.copy(minion.config / "pki/minion/minion.pub", stranger.config / "pki/minion")
        stranger.daemon("salt-minion")
        eventually(lambda: site.salt.events("salt/auth", act="accept", id=minion.id))
        misnamed.sign_in_as("host")  # a later event, so the engine has seen the first
        eventually(lambda: "its key under another id, host" in warnings(misnamed_vm))
        assert site.broker.instance(vm)["stage"] == "not_joined"
        stranger.stop()

        minion.start()
        await_stage(site, vm, "ready")
        eventually(lambda: site.salt.pings(minion.id))
    own_key = (site.salt.pki / "master.pub").read_text()
    report = site.report(site.salt)
    assert (report["fingerprint"], report["outdated"]) == (fingerprint(own_key), False)


def test_highstates_are_reported_however_they_start_and_outlast_an_outage(site):
    master, state = site.salt, site.states / "web.sls"
    schedule = {"nightly": {"function": "state.apply", "hours": 24, "run_on_start": False}}
    vm, minion = approved_minion(site, startup_states="highstate", schedule=schedule)
    with minion:
        minion.start()
        assert eventually(lambda: results(site, vm))[0]["error"] == "no_states"

        (site.states / "top.sls").write_text("base: {'*': [web]}")
        state.write_text(FAILS)
        master.job([minion.id], "state.apply", "test=True", timeout=60)
        master.job([minion.id], "state.apply", "web", timeout=60)
        minion.command("salt-call", "state.apply")
        failure = eventually(lambda: results(site, vm)[1:])[0]
        assert (failure["ok"], failure["failed_states"]) == (False, ["migrate"])
        assert (failure["succeeded"], failure["changed"], failure["failed"]) == (1, 1, 1)

        master.job([minion.id], "schedule.run_job", "nightly", timeout=60)
        eventually(lambda: results(site, vm)[2:])
        master.job([minion.id], ["test.ping", "state.apply"], [], [], timeout=60)
        eventually(lambda: results(site, vm)[3:])
        assert [each["failed_states"] for each in results(site, vm)[1:]] == [["migrate"]] * 3
        assert not any(each["ok"] for each in results(site, vm))

        site.broker.stop()
        for text in (PASSES, "{{ secret"):
            state.write_text(text)
            master.job([minion.id], "state.highstate", timeout=60)
        saved = master.pki / "bootstrap_broker_minions"
        eventually(lambda: any("not_rendered" in path.read_text() for path in saved.glob("a*")))
    master.stop()
    site.broker.start()
    master.start()
    eventually(lambda: len(results(site, vm)) >= 6)
    assert [(each["ok"], each["error"]) for each in results(site, vm)[4:]] == [
        (True, None),
        (False, "not_rendered"),
    ]
    assert "secret" not in str(site.broker.events())


def test_a_minion_that_joined_before_the_engine_came_counts_but_its_successor_does_not(site):
    master, vm = site.salt, site.vm(age_seconds=86_400, attributes={STATUS: "ready"})
    with Minion(master, id_of(vm)) as minion:
        master.put_key(minion.id, minion.public_key)
        assert minion.signs_in()  # the engine knows no such key yet, and notes nothing
    site.cloud.publish(vm, KEY, minion.public_key)
    site.broker.await_key(vm, "held")
    site.command("salt", "adopt", master.pki, "--yes")
    await_stage(site, vm, "ready")

    with master.frozen():
        successor = site.cloud.recreate(vm)
        site.cloud.publish(successor, STATUS, "ready")
        site.cloud.publish(successor, KEY, minion.public_key)
        site.broker.await_key(successor, "approved")
    await_stage(site, successor, "not_joined")
    later_vm, later = approved_minion(site)
    with later:
        assert later.signs_in()
    await_stage(site, later_vm, "ready")
    assert site.broker.instance(successor)["stage"] == "not_joined"
