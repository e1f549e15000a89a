"""The lines on serial port 4, and the SSH host keys that they vouch for."""

import pytest

from tests.support.broker import KEY, STATUS
from tests.support.guest import in_both_shells
from tests.support.serial import CHANGED, host_keys_line, minion_key_line


def leave_host_key(guest, name, public_half):
    guest.write(f"etc/ssh/ssh_host_{name}_key", "private")
    guest.write(f"etc/ssh/ssh_host_{name}_key.pub", public_half)


@in_both_shells
def test_root_vouches_for_each_key_and_signals_each_change(cloud, new_guest):
    cloud.configure(serial_line_ends="lf")
    stale = {"hostkeys/ssh-ed25519": "Zm9yZ2Vk", "hostkeys/ssh-dss": "b2xk", "hostkeys/rdp": "1f"}
    guest = new_guest(
        salt_master="salt", script="rm etc/ssh/ssh_host_rsa_key", vm={"attributes": stale}
    )
    leave_host_key(guest, "rsa", "ssh-rsa cnNh root@image\n")
    leave_host_key(guest, "ed25519", "\ufeffssh-ed25519 ZW+/Qw==\r\n")
    leave_host_key(guest, "ecdsa", "@revoked * not a key\n")
    cloud.write_serial(guest.vm, "half a li")

    guest.boot()

    kept = {"ssh-ed25519": "ZW+/Qw=="}
    assert cloud.serial_output(guest.vm) == "".join(
        [
            "half a li",
            minion_key_line(guest.vm, guest.public_key) + CHANGED,
            host_keys_line(guest.vm, kept | {"ssh-rsa": "cnNh"}),
            host_keys_line(guest.vm, kept) + CHANGED,  # ssh-dss is removed
            CHANGED,  # the status
        ]
    )
    published = {k: v for k, v in cloud.attributes(guest.vm).items() if k.startswith("hostkeys/")}
    assert published == {"hostkeys/ssh-ed25519": "ZW+/Qw==", "hostkeys/rdp": "1f"}


def test_a_vm_without_host_keys_says_so(cloud, new_guest):
    guest = new_guest(proof=" serial\r\n")
    guest.boot()
    assert host_keys_line(guest.vm, {}).strip() in cloud.serial_output(guest.vm).splitlines()


@pytest.mark.parametrize("port", ["missing", "a plain file", "failing"])
@in_both_shells
def test_a_bad_port_fails_only_where_proof_is_demanded(cloud, new_guest, failure, port):
    guest = new_guest(salt_master="salt", proof="serial")
    guest.port.unlink()
    if port == "a plain file":
        guest.port.touch()
    elif port == "failing":
        guest.port.symlink_to("/dev/full")

    assert "remove bootstrap-proof" in failure(guest)
    assert KEY not in cloud.attributes(guest.vm)

    cloud.set_metadata(guest.vm, {"bootstrap-proof": None})
    guest.boot()
    assert cloud.attributes(guest.vm).items() >= {KEY: guest.public_key, STATUS: "ready"}.items()
    assert guest.port.exists() == (port != "missing")


def test_a_misspelt_demand_is_refused(new_guest, failure):
    assert "bootstrap-proof must be serial" in failure(new_guest(proof="true"))
