"""A process that isn't root publishes a key before, during and after the guest script."""

from tests.salt.sites import id_of
from tests.support.broker import KEY
from tests.support.guest import SCRIPT
from tests.support.salt import eventually, key_pair

ATTRIBUTE = f"http://$GCE_METADATA_HOST/computeMetadata/v1/instance/guest-attributes/{KEY}"
FORGE = f'curl -fsS -X PUT -H Metadata-Flavor:Google --data-binary @/home/user/forged "{ATTRIBUTE}"'


def test_a_forged_key_is_never_approved_and_the_real_minion_joins(site, master, new_machine, joins):
    forged = key_pair()[1]
    machine = new_machine(script=f"runuser -u user -- {FORGE}")
    site.cloud.set_metadata(machine.vm, {"startup-script": "true"})
    machine.write("/home/user/forged", forged)
    machine.boot()

    def forged_key_is_held():
        held = site.broker.keys(machine.vm, "held")
        return [key["public_key"].strip() for key in held if "unproven" in key["reasons"]] == [
            forged.strip()
        ]

    machine.run(FORGE, user="user")
    eventually(forged_key_is_held)

    site.cloud.set_metadata(machine.vm, {"startup-script": SCRIPT.read_text()})
    machine.run_script_again()  # its own start-up script forges once more, as the user
    joins(machine)
    machine.run(FORGE, user="user")
    eventually(forged_key_is_held)

    assert master.key(id_of(machine.vm)) == machine.public_key
    approvals = site.broker.events(types="key.approved", instance_id=machine.vm.instance_id)
    assert [event["data"]["public_key"].strip() for event in approvals] == [machine.public_key]
    assert site.broker.wait("ready", machine.vm).is_success
