"""Images whose Salt settings disagree with the guest script's. The minion joins all the same."""

from tests.salt.sites import id_of
from tests.support.salt import eventually


def test_an_image_full_of_other_settings(master, new_machine, joins):
    machine = new_machine(salt_master="127.0.0.1,localhost")
    settings = "id: image\nhash_type: sha512\nappend_domain: lan\nkeysize: 3072\ninclude: a.conf\n"
    machine.write("/etc/salt/minion", settings, append=True)
    machine.write("/etc/salt/minion.d/masters.conf", "master: [old.invalid]\n")
    machine.write("/etc/salt/a.conf", "user: user\nappend_minionid_config_dirs: [pki_dir]\n")
    machine.prepare("install -d -o user /etc/salt/pki /var/cache/salt /var/log/salt")

    joins(machine.boot())

    masters = machine.run("salt-call --local --out txt config.get master").stdout
    assert masters == "local: ['127.0.0.1', 'localhost']\n"
    key = machine.run("openssl pkey -pubin -text", stdin=master.key(id_of(machine.vm))).stdout
    assert "3072 bit" in key


def test_a_provisioned_master_key_is_no_sign_in_and_a_wrong_id_is_corrected(
    site, master, new_machine, joins
):
    machine = new_machine(minion_id="wrong-{name}")
    machine.write("/etc/salt/pki/minion/minion_master.pub", (master.pki / "master.pub").read_text())
    machine.write("/etc/salt/minion", "master: 127.0.0.1\n", append=True)
    # As after cloud-init: the minion has made its own pair, and waits under its host name.
    wait = "ExecStartPre=sh -c 'until [ -s /etc/salt/pki/minion/minion.pub ]; do sleep 1; done'"
    machine.write(
        "/etc/systemd/system/google-startup-scripts.service.d/a.conf", f"[Service]\n{wait}"
    )
    machine.boot()
    assert site.cloud.attributes(machine.vm)["salt/minion-id"] == f"wrong-{machine.vm.name}"

    site.cloud.set_metadata(machine.vm, {"bootstrap-minion-id": None})
    machine.run_script_again()
    joins(machine)

    # As the salt-formula does.
    starts = len(master.starts(id_of(machine.vm)))
    machine.run("rm /etc/salt/minion.d/* && systemctl restart salt-minion")
    eventually(lambda: len(master.starts(id_of(machine.vm))) > starts)


def test_salt_that_the_script_installs_takes_the_published_key(master, new_machine, joins):
    script = f"""
    rm -r /etc/salt
    install-salt {master.version}
    mv /etc/salt /opt/settings
    echo 'pki_dir: /var/lib/salt/pki/minion' >>/opt/settings/minion
    sed -i 's#^ExecStart.*#& -c /opt/settings#' /usr/lib/systemd/system/salt-minion.service
    systemctl daemon-reload
    systemctl start salt-minion
    """
    machine = new_machine(script=script, machine={"salt": False})
    joins(machine.boot())
    assert (
        master.key(id_of(machine.vm)) == machine.read("/var/lib/salt/pki/minion/minion.pub").strip()
    )
