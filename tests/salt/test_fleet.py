"""A fleet's life, with real masters and minions, the broker, the emulator and the guest script."""

import time
from contextlib import ExitStack

import pytest

from tests.salt.sites import QUICK_VERSIONS, Site, id_of
from tests.support.broker import KEY
from tests.support.salt import Minion, eventually, key_pair


@pytest.fixture(scope="module", params=QUICK_VERSIONS)
def version(request):
    return request.param


@pytest.fixture(scope="module")
def site(version, tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site")) as site:
        yield site


@pytest.fixture(scope="module")
def master(site, version):
    return site.master(version, {"rotate_seconds": 1, "reconcile_seconds": 3600}).start()


@pytest.fixture
def keep(master):
    """Ends minions with their test."""
    with ExitStack() as stack:
        yield stack.enter_context
    print(master.log()[-3000:])


@pytest.fixture
def join(site, master, keep):
    """Boot a VM, and wait until it answers."""

    def join(guest=None):
        guest = keep(guest or site.guest(master))
        minion_id = id_of(guest.vm)
        starts = len(master.starts(minion_id))
        guest.boot()
        eventually(lambda: len(master.starts(minion_id)) > starts)
        eventually(lambda: master.pings(minion_id))
        assert master.key(minion_id) == guest.public_key
        return guest

    return join


def test_a_new_vm_answers_unattended_and_no_other_key_gets_its_id(site, master, join, keep):
    guest = join()
    minion_id = id_of(guest.vm)
    (event, *_) = master.events("salt/key", act="accept", id=minion_id)
    assert (event["data"]["pub"].strip(), event["data"]["result"]) == (guest.public_key, True)
    eventually(lambda: site.broker.instance(guest.vm)["stage"] == "ready")
    report = site.report(master)
    assert (report["alive"], report["problem"]) == (True, None)
    assert report["salt_version"].startswith(master.version)

    keep(Minion(master, minion_id)).start()
    eventually(lambda: master.events("salt/auth", act="denied", id=minion_id))
    eventually(lambda: not master.key(minion_id, "minions_denied"))
    assert master.key(minion_id) == guest.public_key
    eventually(lambda: master.pings(minion_id))


def test_a_new_vm_gets_in_after_a_squatter(site, master, join, keep):
    guest = site.guest(master)
    minion_id = id_of(guest.vm)
    squatter = keep(Minion(master, minion_id))
    assert not squatter.signs_in()
    assert master.key(minion_id, "minions_pre") == squatter.public_key
    join(guest)
    assert not master.key(minion_id, "minions_pre")


def test_a_recreated_vm_takes_over_and_the_old_key_is_refused(site, master, join):
    old = join()
    minion_id = id_of(old.vm)
    old.systemctl("stop")
    new = join(site.guest(master, site.cloud.recreate(old.vm)))
    assert new.public_key != old.public_key
    assert master.events("salt/key", act="delete", id=minion_id)

    old.systemctl("start")
    eventually(
        lambda: [
            event
            for event in master.events("salt/auth", act="denied", id=minion_id)
            if event["data"]["pub"].strip() == old.public_key
        ]
    )
    assert master.key(minion_id) == new.public_key


def test_a_rejected_minion_runs_no_job_published_after_the_rotation(site, master, join, tmp_path):
    rejected, bystander = join(), join()
    ids = [id_of(rejected.vm), id_of(bystander.vm)]

    def leave_mark(job):
        """A glob reaches every connected minion, whatever keys the master holds."""
        command = f"touch {tmp_path}/{job}-{{{{ grains.id }}}}"
        master.command("salt", "--async", "web-*", "cmd.run", command, "template=jinja")

    def marked(job):
        return [minion_id for minion_id in ids if (tmp_path / f"{job}-{minion_id}").exists()]

    leave_mark("before")
    eventually(lambda: marked("before") == ids)
    eventually(lambda: not (master.root / "cache/.dfn").exists())
    rotations = master.rotations()
    site.act(rejected.vm, "reject", rejected.public_key)
    eventually(lambda: not master.key(ids[0]) and master.rotations() > rotations)
    assert not list((master.root / "cache").glob(f"*/{ids[0]}.p"))
    assert not (master.root / "cache/minions" / ids[0]).exists()

    leave_mark("after")
    eventually(lambda: master.key(ids[0], "minions_pre"))  # it saw the job, and had to sign in
    eventually(lambda: master.pings(ids[1]))
    leave_mark("later")
    eventually(lambda: ids[1] in marked("later"))
    assert ids[0] not in marked("after") + marked("later")


def test_a_rotated_key_is_back_after_one_approval(site, master, join):
    guest = join()
    minion_id, old_key = id_of(guest.vm), guest.public_key
    guest.boot("--rotate")
    assert site.broker.await_key(guest.vm, "held")["reasons"] == ["key_changed"]
    assert master.key(minion_id) == old_key
    site.act(guest.vm, "approve", guest.public_key)
    eventually(lambda: len(master.starts(minion_id)) > 1 and master.pings(minion_id))
    assert master.key(minion_id) == guest.public_key != old_key


@pytest.mark.slow
def test_two_clones_join_and_the_original_stays(site, master, join):
    original = join()
    metadata = site.metadata_for(master)
    clones = [original.clone(site.vm(metadata=metadata)) for _ in range(2)]
    for clone in clones:
        clone.systemctl("start")  # systemd is quicker than the start-up script
        join(clone)
    guests = [original, *clones]
    assert len({master.key(id_of(guest.vm)) for guest in guests}) == 3
    assert master.key(id_of(original.vm)) == original.public_key
    eventually(lambda: master.pings(*(id_of(guest.vm) for guest in guests)))


def test_only_a_deleted_vms_key_leaves(site, master):
    by_hand = key_pair()[1]
    master.put_key("on-premises", by_hand)
    (deleted, _), (stopped, key) = site.vm_with_key(), site.vm_with_key()
    eventually(lambda: master.key(id_of(deleted)) and master.key(id_of(stopped)))
    site.cloud.stop(stopped)
    eventually(lambda: site.broker.instance(stopped)["status"] == "TERMINATED")
    rotations = master.rotations()
    site.cloud.delete(deleted)
    eventually(lambda: master.events("salt/key", act="delete", id=id_of(deleted)))
    assert master.key(id_of(deleted)) is None
    assert master.key(id_of(stopped)) == key
    assert master.key("on-premises") == by_hand.strip()
    eventually(lambda: master.rotations() > rotations)


def test_a_key_accepted_by_hand_is_a_conflict_until_the_operator_deletes_it(site, master):
    vm, by_hand, published = site.vm(), key_pair()[1].strip(), key_pair()[1].strip()
    master.put_key(id_of(vm), by_hand)
    site.cloud.publish(vm, KEY, published)
    assert f"salt-key -d {id_of(vm)}" in eventually(lambda: site.conflict(master, id_of(vm)))
    assert master.key(id_of(vm)) == by_hand
    assert site.broker.instance(vm)["stage"] == "not_installed"

    master.command("salt-key", "-y", "-d", id_of(vm))
    eventually(lambda: master.key(id_of(vm)) == published and not site.conflict(master, id_of(vm)))


def test_a_rejection_on_the_master_stands_and_a_deletion_does_not(site, master):
    vm, key = site.vm_with_key()
    eventually(lambda: master.key(id_of(vm)))
    master.command("salt-key", "-y", "--include-accepted", "-r", id_of(vm))
    assert "rejected on the master" in eventually(lambda: site.conflict(master, id_of(vm)))
    assert master.key(id_of(vm)) is None
    master.command("salt-key", "-y", "-d", id_of(vm))
    eventually(lambda: master.key(id_of(vm)) == key)


def test_a_sign_in_that_finds_its_key_gone_brings_it_back(site, master, keep):
    vm = site.vm()
    minion = keep(Minion(master, id_of(vm)))
    site.cloud.publish(vm, KEY, minion.public_key)
    eventually(lambda: master.events("salt/key", act="accept", id=minion.id))
    site.await_applied(master)
    (master.pki / "minions" / minion.id).unlink()  # as a racing sign-in does on 3008
    minion.start()
    eventually(lambda: master.starts(minion.id))


@pytest.mark.slow
def test_a_working_fleet_is_adopted_with_no_minion_dropping_off(site, master, keep):
    fleet = {}
    for own_id in (None, "legacy-db"):
        vm = site.vm(age_seconds=86_400)
        minion_id = own_id or id_of(vm)
        fleet[minion_id] = guest = keep(
            site.guest(master, vm, id=minion_id, master="127.0.0.1", acceptance_wait_time=1)
        )
        guest.systemctl("start")
    for minion_id in fleet:
        eventually(lambda: master.key(minion_id, "minions_pre"))  # noqa: B023
    master.command("salt-key", "-y", "-a", ",".join(fleet))
    eventually(lambda: all(map(master.starts, fleet)) and master.pings(*fleet))
    keys = {minion_id: master.key(minion_id) for minion_id in fleet}
    began = time.time()

    for guest in fleet.values():
        site.cloud.set_metadata(guest.vm, site.metadata_for(master))
        guest.systemctl("stop")
        site.cloud.reboot(guest.vm)
        guest.systemctl("start")
        guest.boot()
        assert site.broker.await_key(guest.vm, "held")["reasons"] == ["too_late"]
    eventually(lambda: master.pings(*fleet))

    assert "Adopted 1 key." in site.command("salt", "adopt", master.pki, "--yes")
    assert "Adopted 1 key." in site.command("salt", "adopt", master.pki, "--yes", "--keep-ids")
    site.await_applied(master)
    eventually(lambda: master.pings(*fleet))
    for minion_id, key in keys.items():
        assert master.key(minion_id) == key
        assert not site.conflict(master, minion_id)
        since = [
            event["data"]["act"]
            for tag in ("salt/auth", "salt/key")
            for event in master.events(tag, id=minion_id)
            if event["at"] > began
        ]
        assert set(since) == {"accept"}

    site.cloud.delete(fleet["legacy-db"].vm)
    eventually(lambda: not master.key("legacy-db"))
