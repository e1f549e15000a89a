"""The Terraform sources and their pages stay tidy and true."""

import re
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "terraform"
PAGES = {page.parent: page.read_text() for page in SOURCES.glob("modules/*/README.md")}
AROUND_THE_SNIPPETS = """
variable "broker_url" { type = string }
variable "broker_token" { type = string }

resource "google_compute_instance" "web" {
  name         = "web-1"
  machine_type = "e2-small"
  metadata     = module.guest.metadata
  boot_disk {
    initialize_params { image = "debian-cloud/debian-12" }
  }
  network_interface { network = "default" }
}
"""


def test_the_sources_are_formatted(workspace):
    done = workspace("modules/guest").run("fmt", "-check", "-recursive", SOURCES, check=False)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize("module", sorted(PAGES), ids=lambda module: module.name)
def test_a_modules_page_names_every_variable_and_output(module):
    source = "".join(file.read_text() for file in module.glob("*.tf"))
    names = re.findall(r'^(?:variable|output) "(\w+)"', source, re.MULTILINE)
    assert names
    assert [name for name in names if f"`{name}`" not in PAGES[module]] == []


def test_the_snippets_on_the_pages_plan_together(workspace):
    snippets = re.findall(r"```hcl\n(.*?)```", "".join(PAGES.values()), re.DOTALL)
    place = {"GOOGLE_PROJECT": "acme-prod", "GOOGLE_ZONE": "us-east1-b"}
    terraform = workspace(main=AROUND_THE_SNIPPETS + "".join(snippets), environment=place)
    terraform.write("true", "install.sh")

    changes = terraform.changes(broker_url="http://127.0.0.1:9", broker_token="unused")

    assert changes["module.key.module.request[0].data.http.wait"] == "read"
    assert changes["module.broker_identity.google_service_account.broker"] == "create"
