"""Every example, with the real google provider and guest script, the emulator and a live broker."""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.broker import PROJECT, ZONE, eventually
from tests.support.container import run_container
from tests.support.guest import Guest


@pytest.fixture
def example(workspace, broker):
    def example(name, **variables):
        environment = {
            "TF_VAR_broker_url": broker.url,
            "TF_VAR_broker_token": broker.token,
            "BROKER_URL": broker.url,
            "BROKER_TOKEN": broker.token,
            "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
        }
        return workspace(f"examples/{name}", environment=environment, project=PROJECT, **variables)

    return example


@pytest.fixture
def power_on(cloud):
    """Do what the VM's image would: act out its cloud-init file and run its `startup-script`."""
    with ExitStack() as stack:

        def power_on(name, check=True):
            vm = cloud.get(PROJECT, ZONE, name)
            guest, metadata = stack.enter_context(Guest(vm)), cloud.metadata(vm)
            guest.stand_in("sleep", ":")
            if "user-data" in metadata:
                guest.docker_run = run_container(guest, metadata["user-data"])
            script = guest.write("startup-script", metadata["startup-script"])
            guest.output = guest.boot(script=script, check=check).stdout
            return guest

        yield power_on


@pytest.fixture
def disks_of(broker):
    def disks_of(name):
        found = broker.http.get("/v1/instances", params={"project": PROJECT, "name": name}).json()
        return [disk for instance in found["instances"] for disk in instance["disks"]]

    return disks_of


@pytest.mark.slow
def test_a_minions_key_reaches_the_masters_configuration_in_one_apply(
    example, waiting_apply, power_on, cloud, tmp_path
):
    account = f"minion@{PROJECT}.iam.gserviceaccount.com"
    terraform = example("minion-key", service_account=account, master_pki_dir=str(tmp_path))

    with waiting_apply(terraform):
        minion = power_on("web-1")
    power_on("salt")

    assert (tmp_path / "minions" / minion.config["id"]).read_text().strip() == minion.public_key
    assert terraform.outputs()["public_key"].strip() == minion.public_key
    assert terraform.changes() == {}
    terraform.destroy()
    assert cloud.instances(PROJECT) == []


def test_a_vms_attributes_come_as_a_map(example, waiting_apply, power_on):
    terraform = example("attributes")

    with waiting_apply(terraform):
        power_on("web-1")

    assert terraform.outputs() == {
        "greeting": "Hello world",
        "guest_attributes": {
            "bootstrap": {"status": "ready"},
            "my-namespace": {"my-key": "Hello world"},
        },
    }
    assert terraform.changes() == {}


def test_broker_external_waits_and_keeps_the_token_out_of_the_state(
    example, waiting_apply, power_on, broker
):
    terraform = example("external")

    with waiting_apply(terraform):
        power_on("web-1")

    assert terraform.outputs() == {"greeting": "Hello world"}
    assert broker.token not in (terraform.folder / "terraform.tfstate").read_text()
    terraform.write("true", "hello.sh")
    assert terraform.changes() == {"google_compute_instance.web": "update"}


def test_a_rollout_waits_for_running_members_of_the_new_template(
    example, waiting_apply, power_on, broker, cloud
):
    terraform = example("container-group", size=2)
    planned = {each["type"]: each["change"] for each in terraform.plan()["resource_changes"]}
    assert planned["http"]["actions"] == ["read"]
    template = planned["google_compute_instance_template"]["after"]
    spec = {"labels": template["labels"], "metadata": template["metadata"]}
    size = planned["google_compute_instance_group_manager"]["after"]["target_size"]
    ready = {"bootstrap/status": "ready"}
    cloud.create_members(PROJECT, ZONE, "web", "web-old", size, attributes=ready, **spec)

    # The emulator stands in for the group, so the example's wait gets its names as plain text.
    fleet = {"project": PROJECT, "group": "web", "template": "web-new", "min_size": size}
    terraform.write(json.dumps({"module": {"rollout": {"fleet": fleet}}}), "override.tf.json")
    with waiting_apply(terraform, "-target=module.rollout"):
        members = cloud.create_members(PROJECT, ZONE, "web", "web-new", size, **spec)
        guests = [power_on(member.name) for member in members]

    assert terraform.outputs()["members"] == [member.name for member in members]
    assert guests[0].docker_run == [
        *["run", "--rm", "--name=bootstrap-container", "--env=TZ=Europe/Brussels"],
        *["--publish=80:80", "--entrypoint=nginx", "nginx:1.27", "-g", "daemon off;"],
    ]
    shown = broker.http.get(f"/v1/instances/{PROJECT}/{ZONE}/{members[0].name}").json()
    assert shown["container_image"] == "nginx:1.27"


def test_a_disk_attached_outside_terraform_is_shown_and_plans_no_change(example, disks_of, cloud):
    terraform = example("attached-disk")
    terraform.apply()
    eventually(lambda: len(disks_of("node-1")) == 1)

    cloud.attach_disk(cloud.get(PROJECT, ZONE, "node-1"), "pvc-1")

    eventually(lambda: "pvc-1" in [disk["device_name"] for disk in disks_of("node-1")])
    assert terraform.changes() == {}


def test_terraform_lists_become_bash_arrays(example, waiting_apply, power_on, cloud):
    terraform = example("bash-arrays", volumes=["a b", "$(c) *"], mount_points=["/'a'", "/c"])

    with waiting_apply(terraform):
        worker = power_on("worker-1")

    assert worker.output == "a b belongs at /'a'\n$(c) * belongs at /c\n"
    script = (terraform.folder / "volumes.sh").read_text()
    assert cloud.metadata(worker.vm)["bootstrap-script"] == script


def test_the_broker_lists_all_four_scratch_disks(example, disks_of):
    terraform = example("scratch-disks", scratch_disks=4)

    terraform.apply()

    disks = eventually(lambda: disks_of("cache-1"))
    assert [disk["type"] for disk in disks] == ["PERSISTENT", *["SCRATCH"] * 4]
    assert terraform.changes() == {}
