"""OpenSSH and Ansible against the sshd of really booted VMs that have no Salt."""

from contextlib import ExitStack

import pytest

from tests.support.broker import LABELS, PROJECT, ZONE
from tests.support.guest import SCRIPT
from tests.support.machine import Machine
from tests.support.ssh import ansible, await_host_keys, generate, ssh

WEB = f"web-1.{ZONE}.c.{PROJECT}.internal"
REFUSED = "Host key verification failed"


@pytest.fixture
def identity(tmp_path):
    generate(tmp_path / "identity")
    return tmp_path / "identity"


@pytest.fixture
def switch_on(cloud, identity):
    with ExitStack() as stack:

        def switch_on(vm):
            machine = stack.enter_context(Machine(cloud, vm))
            machine.write(
                "/home/user/.ssh/authorized_keys", identity.with_suffix(".pub").read_text()
            )
            return machine.boot()

        yield switch_on


@pytest.mark.parametrize("proof", ["serial", ""])
def test_ssh_and_ansible_reach_a_new_vm_and_its_successor_but_no_impostor(
    broker, cloud, boot, switch_on, identity, tmp_path, proof
):
    def connect(machine, name=None):
        """With a `name`, it is as if DNS gave the machine's address for it."""
        alias = [f"HostKeyAlias={name}"] if name else []
        return ssh(broker, machine.address, identity, *alias, user="user", command="hostname")

    def ping(*arguments):
        python = "ansible_python_interpreter=/opt/salt-3008/bin/python"
        login = ["--user", "user", "--private-key", identity, "-e", python]
        return ansible(broker, tmp_path, "label_role_web", "-m", "ping", *login, *arguments).stdout

    metadata = {"startup-script": SCRIPT.read_text(), "bootstrap-proof": proof}
    vm = boot(metadata=metadata, labels={**LABELS, "role": "web"})
    web, impostor = switch_on(vm), switch_on(boot("impostor", metadata=metadata))
    for machine in (web, impostor):
        assert broker.wait("ready", machine.vm).is_success
        await_host_keys(broker, machine.vm, "pinned")
    assert connect(web).stdout == connect(web, WEB).stdout == "web-1\n"
    assert f"{WEB} | SUCCESS" in ping()

    # A process on the VM that isn't root publishes the impostor's keys.
    attributes = "http://$GCE_METADATA_HOST/computeMetadata/v1/instance/guest-attributes"
    for kind, key in impostor.host_keys.items():
        put = f"curl -fsS -X PUT -H 'Metadata-Flavor: Google' --data '{key}'"
        web.run(f"{put} {attributes}/hostkeys/{kind}", user="user")
    assert broker.wait(f"hostkeys/{kind}", vm, equals=key).is_success
    assert REFUSED in connect(impostor, WEB).stderr
    assert REFUSED in ping("-e", f"ansible_host={impostor.address}")
    assert connect(web, WEB).stdout == "web-1\n"

    web.power_off()
    successor = switch_on(cloud.recreate(vm))
    assert broker.wait("ready", successor.vm, instance_id=successor.vm.instance_id).is_success
    await_host_keys(broker, successor.vm, "pinned")
    assert connect(successor, WEB).stdout == "web-1\n"
    served = broker.http.get("/v1/known_hosts").text
    assert not any(key in served for key in web.host_keys.values())
    assert f"{WEB} | SUCCESS" in ping()
