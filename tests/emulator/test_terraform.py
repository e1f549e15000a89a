"""The real google provider, and the real gcloud, against the emulator."""

import json
import subprocess

import pytest

from tests.support.terraform import Terraform
from tests.support.tools import tool

ZONE = "europe-west1-c"
INSTANCE = """
variable "release" { default = "one" }
variable "image" { default = "debian-cloud/debian-12" }
variable "machine_type" { default = "n2-standard-2" }
variable "account" { default = "minion" }

resource "google_compute_instance" "web" {
  name         = "web-1"
  machine_type = var.machine_type
  labels       = { release = var.release }
  tags         = [var.release]
  metadata     = { release = var.release, enable-guest-attributes = "TRUE" }

  allow_stopping_for_update = true

  boot_disk {
    initialize_params {
      image = var.image
      size  = 20
    }
  }
  dynamic "scratch_disk" {
    for_each = range(4)
    content { interface = "NVME" }
  }
  network_interface {
    network = "default"
    access_config {}
  }
  scheduling {
    preemptible        = true
    automatic_restart  = false
    provisioning_model = "SPOT"
  }
  service_account {
    email  = "${var.account}@acme.iam.gserviceaccount.com"
    scopes = ["cloud-platform"]
  }
  lifecycle { ignore_changes = [attached_disk] }
}

output "id" { value = google_compute_instance.web.instance_id }
"""
DISK = """
resource "google_compute_disk" "data" {
  name = "data"
  size = 50
}

resource "google_compute_attached_disk" "data" {
  disk     = google_compute_disk.data.id
  instance = google_compute_instance.web.id
}
"""
DATA_SOURCES = """
data "google_compute_instance_guest_attributes" "namespace" {
  name       = "web-1"
  query_path = "my-namespace/"
}

data "google_compute_instance_guest_attributes" "key" {
  name         = "web-1"
  variable_key = "my-namespace/my-key"
}

data "google_compute_instance" "web" { name = "web-1" }

output "items" { value = data.google_compute_instance_guest_attributes.namespace.query_value }
output "value" { value = data.google_compute_instance_guest_attributes.key.variable_value }
output "id" { value = data.google_compute_instance.web.instance_id }
"""


@pytest.fixture
def workspace(tmp_path, cloud, project):
    def prepare(configuration, program="terraform"):
        place = {"GOOGLE_PROJECT": project, "GOOGLE_ZONE": ZONE}
        terraform = Terraform(tmp_path, cloud.url, program, place)
        terraform.write(configuration)
        return terraform.init()

    return prepare


@pytest.mark.parametrize("program", ["terraform", pytest.param("tofu", marks=pytest.mark.slow)])
def test_the_provider_creates_edits_and_deletes_an_instance(workspace, cloud, project, program):
    terraform = workspace(INSTANCE, program)
    created = terraform.apply()
    vm = cloud.get(project, ZONE, "web-1")
    assert created == {"id": vm.instance_id}
    assert [disk["type"] for disk in cloud.describe(vm)["disks"]] == ["PERSISTENT"] + 4 * [
        "SCRATCH"
    ]

    assert terraform.apply(release="two") == created
    edited = cloud.describe(vm)
    assert edited["labels"]["release"] == cloud.metadata(vm)["release"] == "two"
    assert edited["tags"]["items"] == ["two"]

    cloud.attach_disk(vm, "pvc-1")
    assert terraform.changes() == {}

    terraform.destroy()
    assert cloud.instances(project) == []


@pytest.mark.slow
def test_the_provider_resizes_and_replaces_an_instance_and_attaches_disks(
    workspace, cloud, project
):
    terraform = workspace(INSTANCE + DISK)
    created = terraform.apply()
    vm = cloud.get(project, ZONE, "web-1")
    assert cloud.describe(vm)["disks"][-1]["diskSizeGb"] == "50"
    assert terraform.changes() == {}

    assert terraform.apply(machine_type="n2-standard-4", account="other") == created
    resized = cloud.describe(vm)
    assert resized["status"] == "RUNNING"
    assert resized["machineType"].endswith("/n2-standard-4")
    assert resized["serviceAccounts"][0]["email"].startswith("other@")

    terraform.write(INSTANCE)
    replaced = terraform.apply(image="projects/cos-cloud/global/images/family/cos-stable")
    assert created != replaced == {"id": cloud.get(project, ZONE, "web-1").instance_id}
    assert terraform.changes() == {}


def test_the_providers_data_sources_read_a_vm_and_its_attributes(workspace, cloud, vm):
    cloud.publish(vm, "my-namespace/my-key", "Hello world")
    assert workspace(DATA_SOURCES).apply() == {
        "id": vm.instance_id,
        "items": [{"namespace": "my-namespace", "key": "my-key", "value": "Hello world"}],
        "value": "Hello world",
    }


@pytest.mark.slow
def test_gcloud_reads_attributes_and_shows_a_missing_one(cloud, vm, tmp_path):
    environment = {
        "PATH": "/usr/bin:/bin",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE": f"{cloud.url}/compute/v1/",
        "CLOUDSDK_AUTH_ACCESS_TOKEN": "emulated",
        "CLOUDSDK_CONFIG": str(tmp_path),
        "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
        "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
        "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
        "GCE_METADATA_HOST": vm.metadata_host,
        "GCE_METADATA_ROOT": vm.metadata_host,
        "GCE_METADATA_IP": vm.metadata_host,
    }

    def read(path):
        command = [tool("gcloud"), "compute", "instances", "get-guest-attributes", vm.name]
        command += ["--project", vm.project, "--zone", vm.zone, "--query-path", path]
        command += ["--format", "json(value)"]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    cloud.publish(vm, "my-namespace/my-key", "Hello world")
    found = read("my-namespace/my-key")
    assert json.loads(found.stdout) == [{"value": "Hello world"}], found.stderr
    missing = read("other/")
    assert missing.returncode == 1
    assert "'other/' of type 'Guest Attribute' was not found" in missing.stderr
