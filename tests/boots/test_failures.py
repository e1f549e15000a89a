"""Where no minion can join, the VM says why, and the fix that it names makes it join."""

from tests.support.salt import key_pair

PKI = "/etc/salt/pki/minion"


def test_each_fault_of_the_disk_is_named(site, master, new_machine, joins):
    """One machine has them all. Each run names the next, once the last has been fixed."""
    machine = new_machine(salt_master_finger=None, machine={"salt": False}).boot()

    def fails_with(cause, then):
        assert machine.status.startswith("failed: ")
        assert cause in machine.status
        machine.run(then)
        machine.run_script_again()

    fails_with(
        "Salt is not installed",
        f"install-salt {master.version}; ln -s /dev/null /etc/systemd/system/salt-minion.service"
        "; systemctl daemon-reload",
    )
    fails_with(
        "salt-minion would not start",
        "systemctl unmask salt-minion; echo 'a: [' >/etc/salt/minion.d/a.conf",
    )
    fails_with(
        "Error parsing configuration file: /etc/salt/minion.d/a.conf",
        "rm /etc/salt/minion.d/a.conf; echo 'include: own' >>/etc/salt/minion"
        "; echo 'id: other' >/etc/salt/own",
    )
    fails_with(
        "Salt uses id 'other'",
        "echo 'master_type: disable' >/etc/salt/own",
    )
    fails_with(
        "Salt uses master_type 'disable', not 'str'. Remove the setting from /etc/salt/own",
        "echo 'master: 127.0.0.9' >/etc/salt/own",
    )
    fails_with(
        "Salt uses master '127.0.0.9'",
        f"echo >/etc/salt/own; echo '{key_pair()[1]}' >{PKI}/minion_master.pub",
    )
    fails_with("salt-minion can't sign in", f"rm {PKI}/minion_master.pub")
    joins(machine)


def test_a_hash_that_cannot_check_the_fingerprint_is_named(site, new_machine, joins):
    machine = new_machine(vm={"age_seconds": 7200})  # held, so it can't learn the master's key
    machine.write("/etc/salt/minion", "include: own\n", append=True)
    machine.write("/etc/salt/own", "hash_type: sha512\n")
    assert machine.boot().status.startswith("failed: Salt uses hash_type 'sha512'")

    site.broker.await_key(machine.vm, "held")
    site.act(machine.vm, "approve", machine.public_key)
    machine.write("/etc/salt/own", "")
    machine.run_script_again()
    joins(machine)


def test_a_wrong_fingerprint_is_named(site, master, new_machine, joins):
    machine = new_machine(salt_master_finger=bytes(32).hex(":")).boot()
    assert machine.status.startswith("failed: bootstrap-salt-master-finger is not that of")

    site.cloud.set_metadata(machine.vm, site.metadata_for(master))
    machine.run_script_again()
    joins(machine)
