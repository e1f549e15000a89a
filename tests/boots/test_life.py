"""A minion's life under real systemd: joining, rebooting, cloning, rotating and being adopted."""

import re
import shlex
from pathlib import Path

import pytest

from tests.salt.sites import id_of
from tests.support.broker import KEY
from tests.support.salt import eventually
from tests.support.serial import host_keys_line, minion_key_line

PAGE = (Path(__file__).parents[2] / "docs/guest-script.md").read_text()
MAIN_PID = "systemctl show --property MainPID salt-minion"


def run_as_documented(master, option, minion_id):
    """The manual's Salt command, aimed at one minion."""
    (line,) = re.findall(rf"^salt '\*' (.*{option})$", PAGE, re.MULTILINE)
    done = master.command("salt", "--timeout=60", minion_id, *shlex.split(line))
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_vm_joins_with_proof_and_so_does_its_clone(site, master, new_machine, joins):
    machine = new_machine().boot()
    joins(machine)
    key = machine.public_key
    port = site.cloud.serial_output(machine.vm).replace("\r", "")
    assert minion_key_line(machine.vm, key) in port
    assert host_keys_line(machine.vm, machine.host_keys) in port

    assert "denied" in machine.run("echo >/dev/ttyS3", user="user", check=False).stderr
    served = machine.run(f"ssh-keyscan {machine.address}").stdout.splitlines()
    attributes = site.cloud.attributes(machine.vm)
    assert served
    assert all(attributes[f"hostkeys/{kind}"] == key for _, kind, key in map(str.split, served))

    machine.power_off()
    clone = new_machine(machine={"disk_of": machine}).boot()
    joins(clone)
    assert master.key(id_of(clone.vm)) == clone.public_key != key

    joins(machine.reboot())
    assert machine.public_key == key
    assert machine.run("journalctl --boot --unit salt-minion").stdout.count("Started") == 1


def test_one_salt_command_rotates_the_key_unattended(site, master, new_machine, joins):
    machine = new_machine()
    # The harder kind of unit: stopping the minion ends all that it started.
    machine.write("/etc/systemd/system/salt-minion.service.d/a.conf", "[Service]\nKillMode=mixed")
    joins(machine.boot())
    minion_id, old = id_of(machine.vm), machine.public_key

    assert "restarts in two seconds" in run_as_documented(master, "--rotate", minion_id)

    eventually(lambda: len(master.starts(minion_id)) > 1)
    joins(machine)
    assert master.key(minion_id) == machine.public_key != old
    port = site.cloud.serial_output(machine.vm).replace("\r", "")
    assert minion_key_line(machine.vm, machine.public_key) in port


def test_the_highstate_follows_the_script_and_a_late_approval(site, master, new_machine, joins):
    (master.files / "top.sls").write_text("base: {'*': [mark]}")
    (master.files / "mark.sls").write_text("echo highstate >>/root/order: cmd.run")
    script = "echo script >>/root/order"
    machine = new_machine(salt_highstate="true", script=script, vm={"age_seconds": 7200}).boot()
    assert site.broker.await_key(machine.vm, "held")["reasons"] == ["too_late"]
    assert machine.read("/root/order") == "script\n"

    site.act(machine.vm, "approve", machine.public_key)

    eventually(lambda: machine.read("/root/order") == "script\nhighstate\n")
    joins(machine)


@pytest.fixture
def working_minion(site, master, new_machine):
    """An old VM whose minion was set up and accepted by hand. Gives the machine and its id."""
    machine = new_machine(vm={"age_seconds": 86_400})
    metadata = site.cloud.metadata(machine.vm)
    ours = [key for key in metadata if key.startswith(("bootstrap", "startup"))]
    site.cloud.set_metadata(machine.vm, dict.fromkeys(ours))
    settings = "master: 127.0.0.1\nacceptance_wait_time: 1\ninclude: local.conf\n"
    machine.write("/etc/salt/minion", settings, append=True)
    machine.write("/etc/salt/minion.d/a.conf", "hash_type: sha512\nappend_domain: lan\n")
    machine.write("/etc/salt/local.conf", "pki_dir: /var/lib/salt/pki/minion\n")
    machine.boot()
    minion_id = f"{machine.vm.name}.lan"
    master.put_key(minion_id, eventually(lambda: master.key(minion_id, "minions_pre")))
    (master.pki / "minions_pre" / minion_id).unlink()
    eventually(lambda: master.starts(minion_id))
    return machine, minion_id, metadata


def test_a_working_minion_is_adopted_as_it_is(site, master, working_minion, joins):
    machine, minion_id, metadata = working_minion
    state = f"{MAIN_PID}; find /etc/salt /var/lib/salt -type f -exec sha256sum {{}} +"
    before = machine.run(state).stdout

    run_as_documented(master, "--publish", minion_id)

    key = master.key(minion_id)
    assert site.cloud.attributes(machine.vm) == {KEY: key, "salt/minion-id": minion_id}
    machine.port.flush()
    assert minion_key_line(machine.vm, key) in site.cloud.serial_output(machine.vm).replace(
        "\r", ""
    )
    assert machine.run(state).stdout == before

    # The whole script leaves it running, and doesn't lock it out at its next start.
    site.cloud.set_metadata(machine.vm, metadata)
    machine.run_script_again()
    assert machine.run(MAIN_PID).stdout in before
    joins(machine.reboot(), minion_id)
    assert machine.run("salt-call --out txt config.get hash_type").stdout == "local: sha512\n"

    site.act(machine.vm, "approve", key)
    machine.run("sh -s -- --reset-id", stdin=metadata["startup-script"])
    joins(machine)
