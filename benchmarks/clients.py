"""Terraform and the command line, beside what people use without the broker."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import httpx

from benchmarks.harness import Row, emulated_cloud, median_seconds, running_broker, seconds
from benchmarks.seeding import ZONES, settled
from broker.emulator import Control
from tests.support.broker import COMMAND, KEY, PROJECT, Broker, free_port
from tests.support.terraform import Terraform
from tests.support.tools import tool

FLEET = 1000
WAIT = f"/v1/wait?for=key&project={PROJECT}&count={FLEET}"
FROM_MEMORY = f"{WAIT}&timeout=0"

_BY_HTTP = """
variable "url" {}
variable "token" { sensitive = true }
data "http" "fleet" {
  url             = var.url
  request_headers = { Authorization = "Bearer ${var.token}" }
}
output "keys" {
  value = { for vm in jsondecode(data.http.fleet.response_body).instances : vm.name => vm.value }
}
"""
_BY_GOOGLE = """
variable "project" {}
variable "attribute" {}
variable "zones" { type = map(string) }
provider "google" { project = var.project }
data "google_compute_instance_guest_attributes" "vm" {
  for_each     = var.zones
  name         = each.key
  zone         = each.value
  variable_key = var.attribute
}
output "keys" {
  value = {
    for name, vm in data.google_compute_instance_guest_attributes.vm : name => vm.variable_value
  }
}
"""


def run() -> Iterator[Row]:
    fleet = list(settled(FLEET))
    keys = {vm["name"]: vm["attributes"][KEY] for vm in fleet}
    with (
        tempfile.TemporaryDirectory() as folder,
        emulated_cloud() as cloud,
        running_broker(cloud, fleet) as broker,
    ):
        yield from _commands(Path(folder), cloud, broker, keys)
        yield from _terraform(Path(folder), cloud, broker, keys, fleet)


def command_environment(folder: Path, cloud: Control, broker: Broker) -> dict[str, str]:
    """For `broker` and for gcloud."""
    metadata_host = cloud.get(PROJECT, ZONES[0], "vm-0").metadata_host
    return {
        "PATH": os.environ["PATH"],
        # Both programs keep their bytecode, as installed ones do.
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
        "BROKER_URL": broker.url,
        "BROKER_TOKEN": broker.token,
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE": f"{cloud.url}/compute/v1/",
        "CLOUDSDK_AUTH_ACCESS_TOKEN": "emulated",
        "CLOUDSDK_CONFIG": str(folder / "gcloud"),
        "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
        "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
        "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
        **{f"GCE_METADATA_{name}": metadata_host for name in ("HOST", "ROOT", "IP")},
    }


def _commands(folder: Path, cloud: Control, broker: Broker, keys: dict[str, str]) -> Iterator[Row]:
    environment = command_environment(folder, cloud, broker)

    def timed(command: Sequence[object], query: str = "") -> float:
        def call() -> None:
            printed = subprocess.check_output(command, env=environment, input=query, text=True)
            assert keys["vm-0"].splitlines()[3] in printed, printed

        return median_seconds(call)

    read = [tool("gcloud"), "compute", "instances", "get-guest-attributes", "vm-0"]
    where = ["--project", PROJECT, "--zone", ZONES[0], "--query-path", KEY]
    gcloud = timed([*read, *where, "--format", "json(value)"])
    query = json.dumps({"instance": "vm-0", "query_path": KEY})
    for name, took in (
        ("get", timed([COMMAND, "get", "vm-0", KEY])),
        ("external", timed([COMMAND, "external"], query)),
    ):
        yield Row(
            f"`broker {name}`",
            f"{took:.2f} s, {gcloud / took:.1f}x faster",
            f"gcloud: {gcloud:.2f} s",
            "3x faster",
            gcloud / took >= 3,
        )


def _terraform(
    folder: Path, cloud: Control, broker: Broker, keys: dict[str, str], fleet: list[dict]
) -> Iterator[Row]:
    def prepare(name: str, configuration: str) -> Terraform:
        (folder / name).mkdir()
        terraform = Terraform(folder / name, cloud.url)
        terraform.write(configuration)
        return terraform.init()

    def apply(terraform: Terraform, expected: dict = keys, **variables: object) -> float:
        (terraform.folder / "terraform.tfstate").unlink(missing_ok=True)
        took = seconds(lambda: terraform.run("apply", "-auto-approve", **variables))
        assert terraform.outputs()["keys"] == expected
        return took

    by_http = prepare("http", _BY_HTTP)
    with _static_file(folder, broker.http.get(WAIT).content) as file_url:
        # In turns, so that a slow spell of the machine falls on all.
        urls = (broker.url + FROM_MEMORY, broker.url + WAIT, file_url)
        rounds = [
            [*(apply(by_http, url=url, token=broker.token) for url in urls), _list_once(cloud)]
            for _ in range(9)
        ]
    known, confirmed, file, listing = map(median, zip(*rounds, strict=True))
    # What Terraform takes to start, which no server can save.
    with _static_file(folder, b'{"instances": []}') as file_url:
        floor = median(apply(by_http, {}, url=file_url) for _ in range(11))

    # Google's data source would else run into the quota, which flatters the broker.
    cloud.configure(calls_per_minute=10**6)
    zones = {vm["name"]: vm["zone"] for vm in fleet}
    google = apply(prepare("google", _BY_GOOGLE), project=PROJECT, attribute=KEY, zones=zones)

    yield Row(
        f"`terraform apply` reading {FLEET:,} keys, with `timeout=0`",
        f"{known:.2f} s, {google / known:.0f}x faster",
        f"`google_compute_instance_guest_attributes`: {google:.1f} s; "
        f"a static file with no keys: {floor:.2f} s, {google / floor:.0f}x faster",
        "40x faster",
        google / known >= 40,
    )
    yield Row(
        "The same, with each VM confirmed by Compute",
        f"{confirmed:.2f} s, {confirmed / (file + listing):.2f}x",
        f"The same body from a static file, {file:.2f} s, and one listing, {listing:.2f} s",
        "Within 1.2x",
        confirmed <= 1.2 * (file + listing),
    )


def _list_once(cloud: Control) -> float:
    """The seconds that Compute takes to list the fleet's ids."""
    url = f"{cloud.url}/compute/v1/projects/{PROJECT}/aggregated/instances"
    query = {"fields": "items/*/instances/id,nextPageToken"}
    with httpx.Client(trust_env=False, verify=False) as http:
        began = time.perf_counter()
        while token := http.get(url, params=query).raise_for_status().json().get("nextPageToken"):
            query["pageToken"] = token
    return time.perf_counter() - began


@contextmanager
def _static_file(folder: Path, body: bytes) -> Iterator[str]:
    (folder / "static").mkdir(exist_ok=True)
    (folder / "static" / "keys.json").write_bytes(body)
    port = free_port()
    command = [sys.executable, "-u", "-m", "http.server", "--bind", "127.0.0.1", str(port)]
    with subprocess.Popen(
        command, cwd=folder / "static", stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as server:
        try:
            server.stdout.readline()
            yield f"http://127.0.0.1:{port}/keys.json"
        finally:
            server.terminate()
