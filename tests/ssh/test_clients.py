"""Real OpenSSH, Ansible and Terraform, against a real sshd on loopback that stands for the VM."""

import json
import subprocess

import pytest

from tests.support.broker import LABELS, PROJECT, STATUS, ZONE, eventually
from tests.support.ssh import HOST_KEY, USER, Sshd, ansible, await_host_keys, new_host_key, ssh
from tests.support.tools import tool

WEB = f"web-1.{ZONE}.c.{PROJECT}.internal"
REFUSED = "Host key verification failed"


@pytest.fixture
def genuine(identity):
    with Sshd(identity) as sshd:
        yield sshd


@pytest.fixture
def impostor(identity):
    with Sshd(identity) as sshd:
        yield sshd


def test_ssh_reaches_a_vm_and_its_successor_but_no_impostor(
    broker, cloud, pinned, genuine, impostor, identity, cli, tmp_path
):
    def connect(sshd, *options, name=WEB):
        to = [f"HostKeyAlias={name}", f"Port={sshd.port}"]
        return ssh(broker, "127.0.0.1", identity, *to, *options)

    assert REFUSED in connect(genuine).stderr
    vm = pinned(attributes=genuine.attributes)
    assert connect(genuine).stdout == "hello\n"
    (tmp_path / "saved").write_text(cli("known-hosts").ok())
    listed = subprocess.check_output([tool("ssh-keygen"), "-lf", tmp_path / "saved"], text=True)
    fingerprints = await_host_keys(broker, vm, "pinned")["fingerprints"]
    assert [line.split()[1] for line in listed.splitlines()] == list(fingerprints.values())
    from_file = ["KnownHostsCommand=none", f"UserKnownHostsFile={tmp_path}/saved"]
    assert connect(genuine, *from_file, name=f"compute.{vm.instance_id}").stdout == "hello\n"

    for path, key in impostor.attributes.items():
        cloud.publish(vm, path, key)
    await_host_keys(broker, vm, "changed")
    assert REFUSED in connect(impostor).stderr
    assert connect(genuine).stdout == "hello\n"

    successor = cloud.recreate(vm)
    for path, value in {**impostor.attributes, STATUS: "ready"}.items():
        cloud.publish(successor, path, value)
    await_host_keys(broker, successor, "pinned")
    assert connect(impostor).stdout == "hello\n"
    assert REFUSED in connect(genuine).stderr

    broker.stop()
    without_broker = connect(impostor)
    assert (without_broker.returncode, without_broker.stdout) == (255, "")


def test_ansible_gets_groups_from_compute_and_checks_host_keys(
    broker, cloud, boot, pinned, genuine, identity, tmp_path
):
    template = "{{ 6 * 7 }}"
    home = tmp_path / "a home, 100%"
    home.mkdir()
    published = {**genuine.attributes, "salt/minion-id": template, "ansible/host": template}
    pinned(attributes=published, labels={**LABELS, "role": "web-app"}, group="front-end")
    group = {"created-by": f"projects/1/instanceGroupManagers/{template}"}
    pinned("other-key", metadata=group, labels={**LABELS, "role": template})
    keyless = boot("keyless", attributes={STATUS: "ready"})
    await_host_keys(broker, boot("booting", attributes={HOST_KEY: new_host_key()}), "unpinned")
    cloud.stop(stopped := pinned("stopped"))
    eventually(lambda: broker.instance(stopped)["status"] == "TERMINATED")
    assert broker.wait("ready", keyless).is_success

    listed = ansible(broker, home, "--list", program="ansible-inventory")
    assert "1 VM with no host keys" in listed.stderr and "6 * 7" not in listed.stdout
    groups = {
        group: {host.partition(".")[0] for host in value["hosts"]}
        for group, value in json.loads(listed.stdout).items()
        if "hosts" in value
    }
    everyone = ["source_acme_prod", "zone_europe_west1_c", "label_salt_minion"]
    assert groups == {
        **{group: {"web-1", "other-key", "keyless"} for group in everyone},
        **{group: {"web-1"} for group in ("group_front_end", "label_role_web_app")},
    }

    # All three have one address, and the user's settings would trust anything.
    where = ["-e", f"ansible_host=127.0.0.1 ansible_port={genuine.port}", "--forks=1"]
    login = ["--user", USER, "--private-key", identity]
    task = ["-m", "raw", "-a", "echo hello {{ bootstrap.labels.role | default('') }}"]
    order = f"{WEB},other-key*,keyless*"
    done = ansible(broker, home, order, *where, *login, *task, ANSIBLE_HOST_KEY_CHECKING="false")
    assert "hello web-app" in done.stdout, done.stdout + done.stderr
    assert done.stdout.count("UNREACHABLE") == 2 and REFUSED in done.stdout, done.stdout


PROVISIONER = """
variable "url" {}
variable "token" {}
variable "port" {}
variable "identity" {}
variable "wait_for" { default = "host_keys" }

module "ssh" {
  source   = "../modules/wait"
  url      = var.url
  token    = var.token
  instance = { project = "acme-prod", zone = "europe-west1-c", name = "web-1" }
  wait_for = var.wait_for
}

resource "terraform_data" "setup" {
  triggers_replace = [var.port, var.wait_for]
  connection {
    host        = "127.0.0.1"
    port        = var.port
    user        = "deploy"
    private_key = file(var.identity)
    agent       = false
    timeout     = "2s"
    host_key    = module.ssh.host_key
  }
  provisioner "remote-exec" { inline = ["echo $((6 * 7)) on the VM"] }
}
"""


@pytest.mark.parametrize(
    ("program", "kinds"), [("terraform", ["ed25519", "ecdsa", "rsa"]), ("tofu", ["ed25519", "rsa"])]
)
def test_a_provisioner_checks_the_wait_modules_host_key(
    broker, pinned, impostor, identity, workspace, refusal, kinds
):
    with Sshd(identity, kinds) as genuine:
        pinned(attributes=genuine.attributes)
        given = {"url": broker.url, "token": broker.token, "identity": str(identity)}
        terraform = workspace(main=PROVISIONER, **given)
        assert "42 on the VM" in terraform.run("apply", "-auto-approve", port=genuine.port).stdout
    assert "key mismatch" in refusal(terraform, "apply", "-auto-approve", port=impostor.port)
    # Another kind of wait has no key to give, and that must not turn the check off.
    assert "knownhosts" in refusal(terraform, "apply", "-auto-approve", wait_for="bootstrap/status")
