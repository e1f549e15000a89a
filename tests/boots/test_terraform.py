"""One `terraform apply` creates VMs, which really boot, and ends when their highstate has."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.salt.sites import id_of
from tests.support.broker import PROJECT, ZONE
from tests.support.machine import Machine
from tests.support.terraform import Terraform

SOURCES = Path(__file__).parents[2] / "terraform"
ONE_VM = """
variable "broker_url" {}
variable "broker_token" {}
variable "name" {}

module "minion" {
  source = "../modules/guest"
  salt   = { masters = ["127.0.0.1"], highstate = true }
}

resource "google_compute_instance" "web" {
  name         = var.name
  machine_type = "e2-small"
  labels       = module.minion.labels
  metadata     = module.minion.metadata
  boot_disk {
    initialize_params { image = "debian-cloud/debian-12" }
  }
  network_interface { network = "default" }
}

module "converged" {
  source   = "../modules/wait"
  url      = var.broker_url
  token    = var.broker_token
  instance = google_compute_instance.web
  wait_for = "highstate"
}
"""


@pytest.fixture
def workspace(site, master, tmp_path):
    (master.files / "top.sls").write_text("base: {'*': [work], 'broken-*': [trouble]}")
    (master.files / "work.sls").write_text("/root/converged: {file.managed: [contents: done]}")
    (master.files / "trouble.sls").write_text("mount-the-data-disk: test.fail_without_changes")
    shutil.copytree(SOURCES, tmp_path / "terraform", ignore=shutil.ignore_patterns(".*"))

    def workspace(folder):
        place = {"GOOGLE_PROJECT": PROJECT, "GOOGLE_ZONE": ZONE}
        terraform = Terraform(tmp_path / "terraform" / folder, site.cloud.url, environment=place)
        terraform.folder.mkdir(exist_ok=True)
        terraform.variables |= {"broker_url": site.broker.url, "broker_token": site.broker.token}
        return terraform

    return workspace


@pytest.fixture
def apply_and_boot(site, master):
    """Boots `vms()` once the apply waits. Gives the machines, the exit status and the errors."""
    with ExitStack() as stack:

        def apply_and_boot(terraform, vms, *arguments, **variables):
            with terraform.start("apply", "-auto-approve", *arguments, **variables) as process:
                assert any(": Reading..." in line for line in process.stdout), process.stderr.read()
                machines = [stack.enter_context(Machine(site.cloud, vm, master)) for vm in vms()]
                for machine in machines:
                    machine.boot(wait=False)
                _, errors = process.communicate()
            return machines, process.returncode, " ".join(errors.split())

        yield apply_and_boot


def test_an_apply_ends_with_the_highstate_or_names_the_failing_state(
    site, master, workspace, apply_and_boot
):
    terraform = workspace("root")
    terraform.write(ONE_VM)
    terraform.init()

    def apply(name):
        return apply_and_boot(terraform, lambda: [site.cloud.get(PROJECT, ZONE, name)], name=name)

    [machine], status, errors = apply(f"good-{master.version}")
    assert (status, errors) == (0, "")
    assert machine.read("/root/converged") == "done\n"
    assert master.pings(id_of(machine.vm))

    _, status, errors = apply(f"broken-{master.version}")
    assert status == 1
    assert "The broker answered 424" in errors and "mount-the-data-disk" in errors


@pytest.mark.parametrize("master", ["3008"], indirect=True)
def test_the_example_group_is_waited_for_until_its_highstate_succeeds(
    site, workspace, apply_and_boot
):
    terraform = workspace("examples/minion-group").init()
    terraform.variables |= {"project": PROJECT, "size": 2, "salt_master": "127.0.0.1"}
    plan = terraform.plan(image="salt-minion", service_account="minion@example.com")
    planned = {each["type"]: each["change"]["after"] for each in plan["resource_changes"]}
    spec = {
        name: planned["google_compute_instance_template"][name] for name in ("labels", "metadata")
    }

    # The emulator stands in for the group, so the example's wait gets its names as plain text.
    fleet = {
        "project": PROJECT,
        "group": "web",
        "template": "web-v1",
        "min_size": 2,
        "max_failed": 0,
    }
    terraform.write(json.dumps({"module": {"rollout": {"fleet": fleet}}}), "override.tf.json")
    machines, status, errors = apply_and_boot(
        terraform,
        lambda: site.cloud.create_members(PROJECT, ZONE, "web", "web-v1", 2, **spec),
        "-target=module.rollout",
    )

    assert (status, errors) == (0, "")
    assert [machine.read("/root/converged") for machine in machines] == ["done\n"] * 2
    assert terraform.outputs()["addresses"] == {id_of(m.vm): m.address for m in machines}
