"""Which pair the guest script keeps, replaces or refuses to judge."""

import hashlib
import os
import time

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.broker import new_key
from tests.support.guest import in_both_shells
from tests.support.salt import RETRIES

HOUR = 3600
MASTER = "salt.internal"
SCHEDULE = "etc/salt/minion.d/_schedule.conf"


def public_pem(private_key):
    form = serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    return private_key.public_key().public_bytes(*form).decode().strip()


KEY = rsa.generate_private_key(65537, 2048)
PUBLIC = public_pem(KEY)
PRIVATE = KEY.private_bytes(
    serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
).decode()
PUBLIC_BODY = "".join(f"{line}\n" for line in PUBLIC.splitlines()[1:-1])
FINGER = hashlib.sha256(PUBLIC_BODY.encode()).digest().hex(":")
OTHER_FINGER = bytes(32).hex(":")


def default_id(guest):
    return f"{guest.vm.name}.us-east1-b.c.acme-prod.internal"


def backdate(file, seconds):
    os.utime(file, (time.time() - seconds,) * 2)


def leave_pair(guest, age, signed_in=True):
    """What a minion that never met the guest script leaves on the disk."""
    files = {"minion.pem": PRIVATE, "minion.pub": PUBLIC}
    for name, text in (files | {"minion_master.pub": PUBLIC} if signed_in else files).items():
        backdate(guest.write(f"etc/salt/pki/minion/{name}", text), age)
    guest.write("etc/salt/minion_id", "old-id")
    if signed_in:
        backdate(guest.write(SCHEDULE, ""), age)


def disk(guest):
    return {file: file.read_bytes() for file in guest.salt.rglob("*") if file.is_file()}


@in_both_shells
def test_a_first_boot_makes_a_pair_and_publishes_the_public_half(cloud, new_guest):
    guest = new_guest(salt_master=MASTER, salt_master_finger=FINGER)

    guest.boot()

    private = guest.pki / "minion.pem"
    key = serialization.load_pem_private_key(private.read_bytes(), None)
    assert (key.key_size, private.stat().st_mode & 0o777) == (2048, 0o600)
    assert cloud.attributes(guest.vm) == {
        "salt/minion-pub": public_pem(key),
        "salt/minion-id": default_id(guest),
        "bootstrap/status": "ready",
    }
    assert guest.config == {
        "id": default_id(guest),
        "append_domain": "",
        "master": MASTER,
        "hash_type": "sha256",
        "master_finger": FINGER,
        **RETRIES,
    }
    assert guest.log("systemctl")[-1] == "start"


def test_a_reboot_publishes_the_same_key_again_under_the_same_id(cloud, new_guest):
    guest = new_guest(salt_master=MASTER, vm={"age_seconds": 99})
    guest.boot()
    guest.write("etc/salt/pki/minion/minion_master.pub", PUBLIC)
    guest.write(SCHEDULE, "")
    key, stops = guest.public_key, guest.log("systemctl").count("stop")
    config = guest.config
    cloud.publish(guest.vm, "salt/minion-pub", "a squatter's")
    cloud.rename(guest.vm, f"renamed-{guest.vm.name}")
    cloud.set_metadata(guest.vm, {"bootstrap-minion-id": "{name}"})

    guest.boot()

    assert guest.config == config
    assert cloud.attributes(guest.vm)["salt/minion-pub"] == guest.public_key == key
    assert guest.log("systemctl").count("stop") == stops


def test_a_new_master_in_the_metadata_restarts_the_minion_with_its_old_key(cloud, new_guest):
    guest = new_guest(salt_master=MASTER)
    guest.boot()
    key = guest.public_key
    cloud.set_metadata(guest.vm, {"bootstrap-salt-master": "salt2.internal"})

    guest.boot()

    assert (guest.config["master"], guest.public_key) == ("salt2.internal", key)
    assert guest.log("systemctl") == ["stop", "start"] * 2


@in_both_shells
def test_a_pair_that_came_with_a_new_vms_image_is_never_published(cloud, new_guest):
    guest = new_guest(salt_master=MASTER, salt_master_finger=OTHER_FINGER, vm={"age_seconds": 60})
    leave_pair(guest, age=HOUR)

    guest.boot()

    assert cloud.attributes(guest.vm)["salt/minion-pub"] == guest.public_key != PUBLIC
    assert guest.config["id"] == default_id(guest)
    assert not (guest.pki / "minion_master.pub").exists()  # the image knew another master


@pytest.mark.parametrize(
    ("configured", "expected"),
    [("", "old-id"), ("\ufeffid:  'db.example' # by hand\r\n#id: no\r\n", "db.example")],
    ids=["cached", "configured"],
)
@in_both_shells
def test_a_working_minion_keeps_its_pair_its_id_and_its_process(
    cloud, new_guest, configured, expected
):
    guest = new_guest(salt_master=MASTER, salt_master_finger=FINGER, vm={"age_seconds": 9 * HOUR})
    leave_pair(guest, age=8 * HOUR)
    guest.write("etc/salt/minion.d/id.conf", configured)

    guest.boot()
    guest.boot()

    attributes = cloud.attributes(guest.vm)
    assert (attributes["salt/minion-pub"], attributes["salt/minion-id"]) == (PUBLIC, expected)
    assert guest.config["id"] == expected
    assert "stop" not in guest.log("systemctl")


@pytest.mark.parametrize("image_knew_a_master", [False, True])
def test_a_pair_that_salt_made_on_this_vm_but_never_used_takes_the_templates_id(
    new_guest, image_knew_a_master
):
    guest = new_guest(salt_master=MASTER, vm={"age_seconds": 60})
    leave_pair(guest, age=10, signed_in=False)
    if image_knew_a_master:
        backdate(guest.write("etc/salt/pki/minion/minion_master.pub", PUBLIC), HOUR)

    guest.boot()

    assert (guest.public_key, guest.config["id"]) == (PUBLIC, default_id(guest))
    assert guest.log("systemctl")[:2] == ["stop", "start"]


@pytest.mark.parametrize(
    "vm",
    [{"age_seconds": 2 * HOUR}, {"age_seconds": 9 * HOUR, "service_account": None}],
    ids=["older than an old VM", "no identity token"],
)
def test_a_pair_of_unknown_origin_is_left_alone_until_it_is_rotated(cloud, new_guest, failure, vm):
    guest = new_guest(salt_master=MASTER, script="echo ran >>script.log", vm=vm)
    leave_pair(guest, age=3 * HOUR)
    before = disk(guest)

    assert "--rotate" in failure(guest)
    assert disk(guest) == before
    assert list(cloud.attributes(guest.vm)) == ["bootstrap/status"]
    assert (guest.log("systemctl"), guest.log("script")) == ([], ["ran"])

    guest.boot("--rotate")
    guest.boot()

    attributes = cloud.attributes(guest.vm)
    assert attributes["salt/minion-pub"] == guest.public_key != PUBLIC
    assert attributes["bootstrap/status"] == "ready"


def test_a_wrong_fingerprint_does_not_lock_a_working_minion_out(new_guest, failure):
    guest = new_guest(salt_master=MASTER, salt_master_finger=OTHER_FINGER, vm={"age_seconds": 99})
    leave_pair(guest, age=10)
    before = disk(guest)

    assert "bootstrap-salt-master-finger" in failure(guest)
    assert disk(guest) == before


def test_a_working_minion_whose_id_is_nowhere_on_disk_is_left_alone(new_guest, failure):
    guest = new_guest(salt_master=MASTER, vm={"age_seconds": 99})
    leave_pair(guest, age=10)
    (guest.salt / "minion_id").unlink()
    before = disk(guest)

    assert "Set id:" in failure(guest)
    assert disk(guest) == before


@in_both_shells
def test_rotating_replaces_the_pair_and_nothing_else(cloud, new_guest):
    guest = new_guest(salt_master=MASTER, script="echo ran >>script.log", vm={"age_seconds": 99})
    leave_pair(guest, age=10)
    guest.boot()

    done = guest.boot("--rotate")

    assert cloud.attributes(guest.vm) == {
        "salt/minion-pub": guest.public_key,
        "salt/minion-id": "old-id",
        "bootstrap/status": "ready",
    }
    assert guest.public_key != PUBLIC
    assert guest.log("script") == ["ran"]
    assert "broker keys approve" in done.stderr


@pytest.mark.parametrize("text", ["", "no key", new_key()], ids=["empty", "damaged", "another"])
@in_both_shells
def test_a_wrong_public_half_is_derived_again(new_guest, text):
    guest = new_guest(salt_master=MASTER, vm={"age_seconds": 99})
    leave_pair(guest, age=10)
    (guest.pki / "minion.pub").write_text(text)

    guest.boot()

    assert guest.public_key == PUBLIC


def test_a_damaged_private_key_is_named(new_guest, failure):
    guest = new_guest(salt_master=MASTER, vm={"age_seconds": 99})
    leave_pair(guest, age=10)
    (guest.pki / "minion.pem").write_text(PRIVATE[:200])
    assert "minion.pem is damaged" in failure(guest)


def test_no_key_is_rotated_unless_the_new_one_can_be_published(cloud, new_guest):
    guest = new_guest(salt_master=MASTER, proof="serial")
    guest.boot()
    before = disk(guest)

    cloud.set_metadata(guest.vm, {"enable-guest-attributes": "FALSE"})
    assert "enable-guest-attributes" in guest.boot("--rotate", check=False).stderr
    guest.port.unlink()
    assert "/dev/ttyS3" in guest.boot("--rotate", check=False).stderr
    assert disk(guest) == before


def test_only_this_vms_working_key_is_published_on_request(cloud, new_guest):
    guest = new_guest()
    leave_pair(guest, age=10, signed_in=False)
    assert "no minion here that has signed in" in guest.boot("--publish", check=False).stderr
    leave_pair(guest, age=10)
    guest.write("etc/salt/pki/minion/bootstrap.stamp", "instance_id=1\n")
    assert "another VM's" in guest.boot("--publish", check=False).stderr
    assert cloud.attributes(guest.vm) == {}


def test_the_pair_follows_the_minions_own_pki_dir(cloud, new_guest):
    guest = new_guest(salt_master=MASTER)
    guest.write("etc/salt/minion", "pki_dir: /srv/pki")

    guest.boot()

    published = cloud.attributes(guest.vm)["salt/minion-pub"]
    assert (guest.root / "srv/pki/minion.pub").read_text().strip() == published


def test_on_container_optimized_os_the_pair_lives_where_it_survives_a_reboot(cloud, new_guest):
    guest = new_guest(salt_master=MASTER)
    guest.write("etc/os-release", 'NAME="Container-Optimized OS"\nID=cos\n')

    guest.boot()

    public = guest.root / "var/lib/google/salt/pki/minion/minion.pub"
    assert public.read_text().strip() == cloud.attributes(guest.vm)["salt/minion-pub"]
    assert not guest.salt.exists()


@pytest.mark.parametrize(("system", "early"), [("debian", False), ("cos", True)])
def test_only_a_containers_highstate_is_set_before_the_script_ends(new_guest, system, early):
    find = "find . -name zz-bootstrap-highstate.conf"
    guest = new_guest(salt_master=MASTER, salt_highstate="TRUE", script=find)
    guest.write("etc/os-release", f"ID={system}\n")

    assert bool(guest.boot().stdout) == early
    assert guest.run("sh", "-c", find).stdout


def test_without_a_master_no_key_is_made(cloud, new_guest):
    guest = new_guest()

    guest.boot()

    assert cloud.attributes(guest.vm) == {"bootstrap/status": "ready"}
    assert (guest.salt.exists(), guest.log("systemctl")) == (False, [])
    assert "no key to rotate" in guest.boot("--rotate", check=False).stderr
