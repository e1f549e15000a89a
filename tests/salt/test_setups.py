"""Real masters as people set them up, rightly and wrongly."""

import getpass
import os
import subprocess

import pytest

from tests.salt.sites import QUICK_VERSIONS, Site, id_of
from tests.support.broker import KEY, SOURCE
from tests.support.salt import Minion, eventually
from tests.support.tools import tool

on_both_versions = pytest.mark.parametrize("version", QUICK_VERSIONS)


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site


@on_both_versions
def test_a_master_that_is_not_root(site, version):
    user = "nobody" if os.geteuid() == 0 else getpass.getuser()
    master = site.master(version, user=user).start()
    guest = site.enter_context(site.guest(master))
    minion_id = id_of(guest.vm)
    guest.boot()
    eventually(lambda: master.starts(minion_id) and master.pings(minion_id))
    assert (master.pki / "minions" / minion_id).owner() == user

    # As if root had copied the key there before the engine came.
    (master.pki / "minions" / minion_id).unlink()
    master.put_key(minion_id, guest.public_key)
    site.act(guest.vm, "reject", guest.public_key)
    eventually(lambda: not master.key(minion_id) and master.rotations())


def test_each_master_gets_the_keys_of_its_own_sources(site):
    site.broker.restart(sources=[SOURCE, {**SOURCE, "project": "acme-test"}])
    listed, _ = site.vm_with_key()
    site.broker.await_key(listed, "approved")
    prod = site.master("3008", {"sources": ["acme-prod"]}).start()
    test = site.master("3006", {"sources": ["acme-test"]}).start()
    both = site.master("3008").start()
    for master in (prod, test, both):
        site.report(master)
    (in_prod, _), (in_test, _) = site.vm_with_key(), site.vm_with_key(project="acme-test")

    expected = {prod: [listed, in_prod], test: [in_test], both: [listed, in_prod, in_test]}
    eventually(lambda: all(m.key(id_of(vm)) for m, vms in expected.items() for vm in vms))
    for master, vms in expected.items():
        assert {path.name for path in (master.pki / "minions").iterdir()} == set(map(id_of, vms))
    assert site.report(test)["sources"] == ["acme-test"]


@on_both_versions
def test_a_private_certificate_is_trusted_only_with_its_authority(site, tmp_path, version):
    def certify(name, *options):
        new_pair = ["-newkey", "rsa:2048", "-nodes", "-keyout", f"{name}.key", "-out", name]
        command = [tool("openssl"), "req", "-x509", "-subj", f"/CN={name}", *new_pair, *options]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        return tmp_path / name

    authority, ca_file = certify("ca"), certify("other-ca")
    address = "subjectAltName=IP:127.0.0.1"
    certificate = certify("broker", "-CA", "ca", "-CAkey", "ca.key", "-addext", address)
    vm, key = site.vm_with_key()
    site.broker.restart(tls_cert=certificate, tls_key=tmp_path / "broker.key")
    url = site.broker.url.replace("http:", "https:")
    master = site.master(version, {"url": url, "ca_file": str(ca_file)}).start()
    eventually(lambda: "certificate is not trusted" in master.log())
    assert master.key(id_of(vm)) is None

    saved = "\ufeff# Société\n\n" + authority.read_text().replace("\n", " \r\n")
    ca_file.write_text(saved, "utf-8", newline="")
    eventually(lambda: master.key(id_of(vm)) == key)


def test_a_google_id_token_takes_the_place_of_a_stored_one(site):
    email = "salt@acme-prod.iam.gserviceaccount.com"
    google = {
        "audience": "https://broker.internal",
        "certs_url": f"{site.cloud.url}/oauth2/v1/certs",
        "callers": [{"email": email, "scope": "salt"}],
    }
    site.broker.restart(google=google)
    master = site.master("3008")
    master.configure({"url": site.broker.url, "audience": google["audience"]})
    master.environment["GCE_METADATA_HOST"] = site.vm(
        labels={}, service_account=email
    ).metadata_host
    vm, key = site.vm_with_key()
    master.start()
    eventually(lambda: master.key(id_of(vm)) == key)
    assert site.report(master)["alive"]


def test_what_changed_behind_the_masters_back_is_repaired_at_the_next_listing(site):
    vm, key = site.vm_with_key()
    master = site.master("3006", {"reconcile_seconds": 1}).start()
    for _ in range(2):
        eventually(lambda: master.key(id_of(vm)) == key)
        (master.pki / "minions" / id_of(vm)).unlink()
    eventually(lambda: master.key(id_of(vm)) == key)


def test_a_master_can_take_the_engine_while_auto_accept_is_still_on(site):
    master = site.master("3008", auto_accept=True).start()
    vm = site.vm()
    minion = site.enter_context(Minion(master, id_of(vm)))
    assert minion.signs_in()
    site.cloud.publish(vm, KEY, minion.public_key)
    site.broker.await_key(vm, "approved")
    site.await_applied(master)
    assert (master.key(minion.id), site.conflict(master, minion.id)) == (minion.public_key, None)
    site.cloud.delete(vm)
    eventually(lambda: not master.key(minion.id))


def test_the_broker_shows_the_fingerprint_that_salt_key_prints(site):
    master = site.master("3006").start()  # 3008.4 hashes the BEGIN and END lines too
    vm, _ = site.vm_with_key()
    eventually(lambda: master.key(id_of(vm)))
    (key,) = site.broker.keys(vm)
    assert key["fingerprint"] in master.command("salt-key", "-f", id_of(vm)).stdout


def test_a_wrong_token_is_fixed_without_a_restart(site):
    vm, key = site.vm_with_key()
    master = site.master("3006", {"token": "wrong"}).start()
    eventually(lambda: "answered 401" in master.log())
    master.token_file.write_text(f"\ufeff{site.token}\r\n", "utf-8", newline="")
    eventually(lambda: master.key(id_of(vm)) == key)
    eventually(lambda: site.report(master)["problem"] is None)
    assert site.token not in master.log()


@pytest.mark.parametrize(
    ("engine", "settings", "words"),
    [
        ({}, {"keys.cache_driver": "mmap_key"}, "Set keys.cache_driver to localfs_key"),
        ({"sources": ["acme-pord"]}, {}, "acme-pord"),
    ],
    ids=["an unsupported key store", "an unknown source"],
)
def test_a_master_that_cannot_serve_tells_the_broker_why(site, engine, settings, words):
    vm, _ = site.vm_with_key()
    site.broker.await_key(vm, "approved")
    master = site.master("3008", engine, **settings).start()
    assert words in site.report(master)["problem"]
    assert words in master.log()
    assert master.key(id_of(vm)) is None
    assert site.broker.instance(vm)["stage"] == "not_installed"


def test_a_wrong_option_is_logged_without_a_traceback(site):
    master = site.master("3008", {"source": "acme-prod"}).start()
    eventually(lambda: "'source' is no option" in master.log())
    assert "Traceback" not in master.log()


@on_both_versions
def test_a_sign_in_attempt_has_its_vm_read_in_a_flood_that_costs_no_calls(site, version):
    # A settled VM that is not due for an hour: only a refresh request can have it read.
    site.broker.restart(compute={**site.broker.settings["compute"], "settled_seconds": 3600})
    master = site.master(version).start()
    vm = site.vm(age_seconds=86_400)
    eventually(lambda: (site.broker.instance(vm) or {}).get("read_at"))
    minion = site.enter_context(Minion(master, id_of(vm)))
    site.cloud.publish(vm, KEY, minion.public_key)

    def reads():
        return [call.name for call in site.cloud.calls(method="getGuestAttributes")]

    before = reads()
    flood = [f"invented-{number}.{vm.zone}.c.{vm.project}.internal" for number in range(150)]
    minion.sign_in_as(*flood[:100], "*", "web-*")
    assert (reads(), site.broker.keys(vm)) == (before, [])
    minion.sign_in_as(*flood[100:140], minion.id, *flood[140:])
    assert site.broker.await_key(vm, "held")["public_key"].strip() == minion.public_key
    assert set(reads()) == {vm.name}


@pytest.mark.slow
def test_more_keys_than_one_answer_of_the_feed_holds_all_arrive(site):
    site.broker.restart(compute={**site.broker.settings["compute"], "calls_per_minute": 60_000})
    master = site.master("3008").start()
    site.report(master)
    approved = site.approve_many(600, [master])  # each is two events
    assert all(map(master.key, approved))
    eventually(lambda: len(master.events("salt/key", act="accept")) == len(approved))


@on_both_versions
def test_a_successor_gets_none_of_its_predecessors_cached_pillar(site, tmp_path, version):
    (tmp_path / "pillar").mkdir()
    (tmp_path / "pillar/top.sls").write_text("base: {'*': [secret]}")
    settings = {"pillar_cache": True, "pillar_roots": {"base": [str(tmp_path / "pillar")]}}
    master = site.master(version, **settings).start()
    vm = site.vm()
    for secret in ("the predecessor's", "the successor's"):
        (tmp_path / "pillar/secret.sls").write_text(f"password: {secret}")
        minion = site.enter_context(Minion(master, id_of(vm), pillarenv="base"))
        with master.frozen():  # so that one key replaces the other in a single step
            vm = site.cloud.recreate(vm)
            site.cloud.publish(vm, KEY, minion.public_key)
            site.broker.await_key(vm, "approved")
        eventually(lambda: master.key(minion.id) == minion.public_key)  # noqa: B023
        template = "string={{ pillar.password }}"
        assert secret in minion.command("salt-call", "slsutil.renderer", template).stdout
