"""Each way for a boot to go wrong: the VM is not ready, and the fix that is shown makes it so.

The commands are pasted into a shell, with real gcloud and OpenSSH. Two things stand in: the
emulator for Compute, and a local script for the download of Salt's installer.
"""

import html
import re

import pytest

from broker.instances.fixes import SALT_INSTALLER
from broker.keys.reasons import EXPLANATIONS, Reason
from tests.salt.sites import Site, id_of
from tests.support.broker import KEY
from tests.support.guest import SCRIPT
from tests.support.machine import Machine
from tests.support.salt import eventually, key_pair
from tests.support.shell import Shell
from tests.support.tools import SALT_VERSIONS, salt_bin

A_DAY = 86_400
# Serves an installer whose third argument, after `-X stable`, is the version.
CURL = f"""#!/bin/sh
case "$*" in *{SALT_INSTALLER}*) echo 'install-salt $3'; exit ;; esac
exec /usr/bin/curl "$@"
"""


@pytest.fixture(scope="module")
def master(site):
    with site.master(SALT_VERSIONS[-1], {"rotate_seconds": 1}) as master:
        site.report(master.start())
        yield master


@pytest.fixture(scope="module")
def shell(site, tmp_path_factory):
    return Shell(site.broker, site.cloud, tmp_path_factory.mktemp("home"))


@pytest.fixture
def start(new_machine, site, master, shell):
    """Boots a VM, and returns the operator who looks after it."""
    return lambda **settings: Operator(site, master, shell, new_machine(**settings)).boot()


class Operator:
    def __init__(self, site, master, shell, machine):
        self.site, self.master, self.shell = site, master, shell
        self.machine, self.vm = machine, machine.vm
        shell.admit_to(machine)
        machine.write("/usr/local/bin/curl", CURL).chmod(0o755)

    def boot(self):
        self.machine.boot()
        return self

    def why(self):
        return self.site.broker.get("/v1/why", name=self.vm.name)

    def sees(self, words):
        """Waits until the first broken link says this. Returns the link."""

        def broken():
            why = self.why()
            link = next((link for link in why["links"] if not link["ok"]), None)
            assert link, why
            print(link["detail"])
            return words in link["detail"] and link

        link = eventually(broken)
        assert self.site.broker.wait("ready", self.vm, timeout=0).status_code != 200
        return link

    def fixes(self, words, then="", **options):
        self.shell.paste(self.sees(words)["cure"] + then, **options)

    def has_a_working_minion(self):
        eventually(lambda: self.why()["stage"] == "ready")
        assert self.site.broker.wait("ready", self.vm).status_code == 200
        eventually(lambda: self.master.pings(id_of(self.vm)))


def test_a_vm_that_lacks_everything_is_led_to_a_working_minion(site, master, shell):
    own_script = "#!/bin/sh\necho 'ran, twice' >>/var/log/own\n"
    metadata = {"startup-script": own_script}
    vm = site.vm(labels={}, guest_attributes=False, metadata=metadata, age_seconds=A_DAY)
    with Machine(site.cloud, vm, master, salt=False) as machine:
        operator = Operator(site, master, shell, machine).boot()
        operator.fixes("No source selects a VM called")
        operator.fixes("Guest attributes are turned off")
        fix = operator.sees("It has a start-up script of its own")["cure"]
        assert "set it to the address of your master" in shell.paste(fix, check=False).stderr
        shell.paste(fix, SALT_MASTER="127.0.0.1")
        operator.fixes("It appeared more than", " --yes")
        operator.fixes("Salt is not installed")
        operator.has_a_working_minion()

        stored = {
            item["key"]: item["value"] for item in site.cloud.describe(vm)["metadata"]["items"]
        }
        assert (stored["bootstrap-script"], stored["bootstrap-proof"]) == (own_script, "serial")


def test_attributes_that_are_off_or_were_never_on(start, site):
    operator = start(vm={"guest_attributes": False})
    operator.fixes("Guest attributes are turned off")
    operator.has_a_working_minion()

    operator = start(vm={"guest_attributes": None})
    operator.fixes("Turn guest attributes on")
    operator.has_a_working_minion()


def test_a_wrong_key_attribute_then_a_wrong_minion_id(start):
    operator = start(key_attribute="other/key", proof=None)  # or the port would give the key
    operator.fixes(f"put none at {KEY}")
    operator.has_a_working_minion()

    operator = start(minion_id="{name}")
    operator.fixes(f"says that its minion id is {operator.vm.name},")
    operator.has_a_working_minion()


def test_a_master_that_is_not_named_or_is_out_of_reach(start, shell):
    start().has_a_working_minion()  # so that the broker knows an address that works

    operator = start(salt_master="127.0.0.9")
    operator.fixes("It calls its master 127.0.0.9, but those that joined use 127.0.0.1")
    operator.has_a_working_minion()

    operator = start(salt_master=None, salt_master_finger=None)
    last = eventually(lambda: (links := operator.why()["links"])[-1]["ok"] and links[-1])
    assert "is no minion" in last["detail"]
    shell.paste(re.search("`(.+)`", last["detail"])[1])
    eventually(lambda: operator.master.pings(id_of(operator.vm)))
    operator.has_a_working_minion()


def test_a_failed_script_shows_behind_a_held_key_and_a_minion_that_is_down(start, site):
    operator = start(script="test -e /mended", vm={"age_seconds": A_DAY})
    operator.machine.run("systemctl kill --signal KILL salt-minion; systemctl stop salt-minion")
    eventually(lambda: operator.why()["stage"] == "failed")
    assert "exited with status 1" in operator.why()["links"][-1]["detail"]
    operator.fixes("The key is held", " --yes")
    operator.machine.run("touch /mended")
    operator.fixes("the start-up script exited with status 1")
    operator.has_a_working_minion()


def test_a_minion_that_went_down_before_its_approval_then_a_ban(start, site):
    operator = start(vm={"age_seconds": A_DAY})
    operator.machine.run("systemctl kill --signal KILL salt-minion; systemctl stop salt-minion")
    operator.fixes("The key is held", " --yes")
    assert not operator.master.pings(id_of(operator.vm))
    operator.fixes("No master has heard from its minion")
    operator.has_a_working_minion()

    site.act(operator.vm, "ban", operator.machine.public_key)
    eventually(lambda: not operator.master.pings(id_of(operator.vm)))
    operator.fixes("An operator banned its key")
    operator.fixes("An operator banned an earlier key of this VM", " --yes")
    operator.has_a_working_minion()


def test_a_script_that_gives_no_proof(new_machine, site, master, shell):
    silent = SCRIPT.read_text().replace("vouch minion-key", ": minion-key")
    operator = Operator(site, master, shell, new_machine())
    metadata = site.metadata_for(master) | {"startup-script": silent, "bootstrap-proof": "serial"}
    site.cloud.set_metadata(operator.vm, metadata | {"enable-guest-attributes": "TRUE"})
    operator.boot().fixes(EXPLANATIONS[Reason.UNPROVEN])
    operator.has_a_working_minion()


def test_a_master_that_has_another_key_for_the_id(new_machine, site, master, shell):
    operator = Operator(site, master, shell, new_machine())
    master.put_key(id_of(operator.vm), key_pair()[1])
    fix = re.search("`(.+)`", operator.boot().sees("has accepted another key")["detail"])[1]
    on_master = {
        "PATH": f"{salt_bin(master.version)}:/usr/bin",
        "SALT_CONFIG_DIR": str(master.config),
    }
    shell.paste(f"{fix} --yes", **on_master)
    operator.has_a_working_minion()


def test_a_vm_that_is_stopped(new_machine, site, master, shell):
    operator = Operator(site, master, shell, new_machine(vm={"status": "TERMINATED"}))
    operator.fixes("It is not running")
    assert site.cloud.describe(operator.vm)["status"] == "RUNNING"
    operator.boot().has_a_working_minion()


def test_the_empty_brokers_steps_make_a_working_minion(tmp_path):
    source = {"project": "acme-prod", "labels": {"salt": "*"}, "service_accounts": ["*"]}
    source |= {"minion_id": "{name}.prod", "key_attribute": "acme/key"}
    with Site(tmp_path, sources=[source]) as site, site.master(SALT_VERSIONS[-1]) as master:
        site.report(master.start())
        shell = Shell(site.broker, site.cloud, tmp_path)
        page = site.broker.http.get("/").text
        save, create, doctor = map(html.unescape, re.findall("<pre><code>(.+?)</code>", page, re.S))
        shell.paste(f"{save}\n{create}", ZONE="europe-west1-c", SALT_MASTER="127.0.0.1")
        assert "It selects 1 VM" in shell.paste(doctor, check=False).stdout

        vm = site.cloud.get("acme-prod", "europe-west1-c", "web-1")
        with Machine(site.cloud, vm, master, salt=False) as machine:
            Operator(site, master, shell, machine).boot()
            assert site.broker.wait("ready", vm).status_code == 200
            eventually(lambda: master.pings("web-1.prod"))
