"""Start-up scripts and machines that misbehave. None of it depends on Salt's version."""

import pytest

from tests.support.broker import KEY
from tests.support.salt import eventually

pytestmark = pytest.mark.parametrize("master", ["3006"], indirect=True)


def test_a_rough_script_still_leaves_a_status(site, new_machine, joins):
    script = """
    find /tmp /var/tmp -mindepth 1 -delete
    head -c 200000 /dev/zero | tr '\\0' '#'
    echo; echo 'still heard'
    [ -e /root/fixed ] || kill 0
    """
    machine = new_machine(script=script).boot()
    assert machine.status.startswith("failed: the start-up script exited with status 143")
    assert "still heard" in machine.journal("google-startup-scripts")

    machine.write("/root/fixed", "")
    machine.run_script_again()
    joins(machine)


def test_a_guest_script_that_is_stopped_says_so(new_machine):
    machine = new_machine(salt_master=None, script="touch /root/began; sleep 300").boot(wait=False)
    eventually((machine.root / "root/began").exists)
    machine.run("systemctl kill google-startup-scripts")
    assert eventually(lambda: machine.status).startswith("failed: the guest script was stopped")


def test_a_script_that_reboots_the_vm_is_no_failure(site, new_machine, joins):
    script = "[ -e /root/rebooted ] || { touch /root/rebooted; systemctl reboot; exit 1; }"
    machine = new_machine(script=script).boot(wait=False)
    assert eventually(lambda: machine.status) == "ready"
    assert site.cloud.calls(name=machine.vm.name, method="guest.delete") == []
    joins(machine.await_script())


def test_a_child_that_outlived_its_minion_is_no_rival(master, new_machine, joins):
    machine = new_machine().boot()
    joins(machine)
    child = machine.run("cat /run/salt-minion.pid").stdout.strip()
    machine.run(f"kill -STOP {child}; systemctl kill --kill-whom main --signal KILL salt-minion")

    machine.run_script_again()

    joins(machine)


def test_without_the_port_proof_fails_closed(site, new_machine, joins):
    machine = new_machine(machine={"port": False}).boot()
    assert "remove bootstrap-proof" in machine.status
    assert KEY not in site.cloud.attributes(machine.vm)

    # As Google's agent does. Otherwise the script needs an eleventh query, and waits a minute.
    for kind, key in machine.host_keys.items():
        site.cloud.publish(machine.vm, f"hostkeys/{kind}", key)
    site.cloud.set_metadata(machine.vm, {"bootstrap-proof": None})
    machine.run_script_again()
    joins(machine)
