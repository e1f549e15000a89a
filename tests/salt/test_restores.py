"""A real master whose broker is down, emptied or restored, and one that is killed itself."""

import re
import shutil
from contextlib import contextmanager

import pytest

from tests.salt.sites import QUICK_VERSIONS, Site, fingerprint, id_of
from tests.support.broker import KEY
from tests.support.salt import Minion, eventually, key_pair


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site


@pytest.fixture(params=QUICK_VERSIONS)
def master(site, request):
    return site.master(request.param).start()


def back_up(site, name):
    site.broker.stop()
    shutil.copytree(site.database.parent, site.database.parent.with_name(name))
    site.broker.start()
    return site.database.parent.with_name(name)


@contextmanager
def restored(site, backup):
    """The body runs while the broker is down."""
    site.broker.stop()
    shutil.rmtree(site.database.parent)
    shutil.copytree(backup, site.database.parent)
    yield
    site.broker.start()


def test_a_key_banned_since_the_backup_stays_out(site, master):
    banned = site.vm()
    minion = site.enter_context(Minion(master, id_of(banned)))
    site.cloud.publish(banned, KEY, minion.public_key)
    eventually(lambda: master.key(minion.id))
    backup = back_up(site, "backup")

    # Too old to be approved again by itself, so the restored broker knows no approval for it.
    newer, newer_key = site.vm_with_key(age_seconds=86_400)
    site.broker.await_key(newer, "held")
    site.act(newer, "approve", newer_key)
    site.act(banned, "ban", minion.public_key)
    eventually(lambda: master.key(id_of(newer)) and not master.key(minion.id))

    with restored(site, backup):
        master.stop()  # what it knows must be on its disk
        master.start()
    assert site.broker.keys(banned, "approved")
    assert "later decision" in eventually(lambda: site.conflict(master, minion.id))
    assert site.report(master)["unknown"] == [id_of(newer)]
    assert master.key(id_of(newer)) == newer_key
    assert not minion.signs_in()
    assert master.key(minion.id) is None

    master.command("salt-key", "-y", "-d", id_of(newer))
    eventually(lambda: site.report(master)["unknown"] == [])
    assert master.key(id_of(newer)) is None

    fix = re.search("`broker (.*)`", site.conflict(master, minion.id))[1]
    site.command(*fix.split(), "--yes")
    site.command("keys", "approve", banned.name, "--fingerprint", fingerprint(minion.public_key))
    eventually(lambda: master.key(minion.id) and not site.conflict(master, minion.id))
    assert minion.signs_in()


def test_an_emptied_broker_evicts_nobody_and_lets_nobody_back_in(site, master):
    empty = back_up(site, "empty")
    fleet = [site.vm_with_key() for _ in range(5)]
    eventually(lambda: all(master.key(id_of(vm)) for vm, _ in fleet))
    (good, good_key), (swapped, first_key), (replaced, _), *turned_away = fleet
    for vm, key in turned_away:
        site.act(vm, "ban", key)
    (banned, _), (succeeded, banned_key) = turned_away
    copycat, held_key = site.vm_with_key(age_seconds=86_400)
    site.broker.await_key(copycat, "held")
    site.act(copycat, "ban", held_key)
    site.await_applied(master)

    with restored(site, empty):
        site.cloud.publish(swapped, KEY, key_pair()[1])
        site.cloud.publish(site.cloud.recreate(succeeded), KEY, banned_key)
        site.cloud.publish(site.cloud.recreate(replaced), KEY, fresh_key := key_pair()[1].strip())
        site.cloud.delete(copycat)
        another, _ = site.vm_with_key(held_key)
    eventually(lambda: len(site.broker.keys(state="approved")) == 6)
    refused = sorted(map(id_of, (swapped, banned, succeeded, another)))
    eventually(lambda: [c["minion_id"] for c in site.report(master)["conflicts"]] == refused)
    site.await_applied(master)
    assert {path.name: master.key(path.name) for path in (master.pki / "minions").iterdir()} == {
        id_of(good): good_key,
        id_of(swapped): first_key,
        id_of(replaced): fresh_key,
    }


def test_a_master_that_was_down_catches_up(site, master):
    (deleted, _), (rejected, key) = site.vm_with_key(), site.vm_with_key()
    eventually(lambda: master.key(id_of(deleted)) and master.key(id_of(rejected)))
    master.stop()
    shutil.rmtree(master.root / "cache")
    site.cloud.delete(deleted)
    site.act(rejected, "reject", key)
    new, _ = site.vm_with_key()
    site.broker.await_key(deleted, "revoked")
    master.start()
    eventually(lambda: [path.name for path in (master.pki / "minions").iterdir()] == [id_of(new)])
    eventually(master.rotations)


def test_lifting_a_ban_on_a_held_key_lets_it_in(site, master):
    strict = {**site.broker.settings["sources"][0], "service_accounts": []}
    lenient = site.broker.settings["sources"]
    site.broker.restart(sources=[strict])
    vm, key = site.vm_with_key()
    site.broker.await_key(vm, "held")
    site.act(vm, "ban", key)
    site.await_applied(master)
    site.broker.restart(sources=lenient)
    later, _ = site.vm_with_key()
    eventually(lambda: master.key(id_of(later)))  # so it is following the feed again
    assert master.key(id_of(vm)) is None
    site.act(vm, "unban", key)
    eventually(lambda: master.key(id_of(vm)) == key)
