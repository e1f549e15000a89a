"""The wait module against a live broker."""

import re
import shlex
import socket
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.support.broker import LABELS, PROJECT, STATUS, ZONE, free_port
from tests.support.guest import Guest
from tests.support.tools import tool

PAGE = Path(__file__).parents[2] / "terraform/modules/wait/README.md"
VM_AND_CONSUMER = """
variable "url" {}
variable "token" {}
variable "release" { default = "one" }
variable "timeout" { default = 120 }
variable "wait" { default = true }

resource "google_compute_instance" "web" {
  name         = "web-1"
  machine_type = "e2-small"
  labels       = { salt = "minion", release = var.release }
  metadata     = { enable-guest-attributes = "TRUE" }
  boot_disk {
    initialize_params { image = "debian-cloud/debian-12" }
  }
  network_interface { network = "default" }
}

module "version" {
  source   = "../modules/wait"
  url      = var.url
  token    = var.token
  instance = google_compute_instance.web
  wait_for = "app/version"
  timeout  = var.timeout
  until    = timeadd(google_compute_instance.web.creation_timestamp, "15m")
  enabled  = var.wait
  retries  = 0
}

resource "local_file" "consumer" {
  filename = "version"
  content  = module.version.value
}
"""
NO_CONSUMER = """
variable "url" {}
variable "token" {}
variable "vm" {}

resource "terraform_data" "vm" { input = var.vm } # unknown until the apply, like a new VM

module "booted" {
  source   = "../modules/wait"
  url      = var.url
  token    = var.token
  instance = terraform_data.vm.output
  wait_for = "ready"
}
"""
WITH_ID_TOKEN = """
variable "url" {}
variable "vm" {}
variable "tokens" {}

resource "terraform_data" "vm" { input = var.vm }

# In place of Google's data source: it gives the present token for an audience.
data "local_file" "token" { filename = "${var.tokens}/${split(":", module.booted.audience)[2]}" }

module "booted" {
  source   = "../modules/wait"
  url      = var.url
  token    = data.local_file.token.content
  instance = terraform_data.vm.output
  wait_for = "ready"
}

output "value" { value = module.booted.value }
"""


@pytest.fixture
def stack(workspace, broker):
    place = {"GOOGLE_PROJECT": PROJECT, "GOOGLE_ZONE": ZONE}
    return workspace(main=VM_AND_CONSUMER, environment=place, url=broker.url, token=broker.token)


@pytest.fixture
def module(workspace, broker):
    return workspace("modules/wait", url=broker.url, token=broker.token, timeout=60)


@pytest.fixture
def broker_down():
    """The address of a port that is ours, and that nothing answers on."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


def by_name(vm):
    return {"project": vm.project, "zone": vm.zone, "name": vm.name}


def test_a_create_waits_an_edit_changes_nothing_and_a_replace_waits_for_the_new_vm(
    stack, waiting_apply, cloud
):
    consumer = stack.folder / "version"
    with waiting_apply(stack):
        assert not consumer.exists()
        old = cloud.get(PROJECT, ZONE, "web-1")
        cloud.publish(old, "app/version", "old")
    assert consumer.read_text() == "old"
    assert stack.changes() == {}

    assert stack.changes(release="two") == {"google_compute_instance.web": "update"}

    with waiting_apply(stack, "-replace=google_compute_instance.web"):
        new = cloud.get(PROJECT, ZONE, "web-1")
        assert new.instance_id != old.instance_id
        cloud.publish(new, "app/version", "new")
    assert consumer.read_text() == "new"
    assert stack.changes() == {}


def test_a_timeout_stops_the_apply_with_one_explanation_and_destroy_still_works(
    stack, refusal, cloud
):
    error = refusal(stack, "apply", "-auto-approve", timeout=1)

    assert error.count("Error:") == 1
    assert re.search("The broker answered 408: .*web-1", error)
    assert not (stack.folder / "version").exists()

    stack.destroy()
    assert cloud.instances(PROJECT) == []
    stack.destroy()


def test_the_pages_commands_work_while_the_broker_is_down(
    stack, waiting_apply, refusal, cloud, boot, broker_down
):
    with waiting_apply(stack):
        cloud.publish(cloud.get(PROJECT, ZONE, "web-1"), "app/version", "1")
    assert "connection refused" in refusal(stack, "plan", url=broker_down)

    commands = re.findall(r"^terraform (.*)", PAGE.read_text(), re.MULTILINE)
    state = stack.folder / "terraform.tfstate"
    applied = state.read_text()
    for verb, *options in map(shlex.split, commands):
        if not cloud.instances(PROJECT):  # put back what the last command destroyed
            state.write_text(applied)
            boot()
        stack.run(verb, *options, *["-auto-approve"] * (verb == "destroy"))
        assert ("google_compute_instance" in state.read_text()) == (verb == "plan")
    assert (len(commands), cloud.instances(PROJECT)) == (3, [])


def test_a_key_is_given_with_its_minion_id_and_the_vms_attributes(module, boot):
    vm = boot(metadata={"bootstrap-salt-master": "salt"})
    with Guest(vm) as guest:
        guest.stand_in("sleep", ":")
        guest.boot()

        outputs = module.apply(instance=by_name(vm), wait_for="key")

        assert outputs["value"].strip() == guest.public_key
        assert outputs["minion_id"] == guest.config["id"]
        assert outputs["values"] == {"web-1": outputs["value"]}
        assert outputs["guest_attributes"]["salt"]["minion-pub"] == guest.public_key


def test_a_namespace_is_a_map_and_equals_takes_any_text(module, boot, refusal):
    odd = "a&for=ready b+é%20#\r\n"
    vm = boot(attributes={"app/odd": odd, "app/empty": ""})

    assert module.apply(instance=by_name(vm), wait_for="app/")["value"] == {"odd": odd, "empty": ""}
    assert module.apply(wait_for="app/odd", equals=odd)["value"] == odd
    assert "408" in refusal(module, "plan", equals="a", timeout=0)


def test_a_fleet_counts_its_own_members_and_a_larger_one_is_waited_for_at_the_apply(
    module, boot, waiting_apply
):
    def member(name, zone, template="web-v2", tier="web"):
        spec = {"group": "web", "template": template, "attributes": {"app/zone": zone}}
        boot(name, zone=zone, labels=LABELS | {"tier": tier}, **spec)

    member("old", "us-east1-b", template="web-v1")
    member("other", "us-east1-b", tier="db")
    member("twin", "us-east1-b")
    member("twin", "us-east1-c")
    fleet = {"project": PROJECT, "labels": {"tier": "web"}, "group": "web", "min_size": 2}
    fleet["template"] = f"projects/{PROJECT}/global/instanceTemplates/web-v2"
    twins = {"us-east1-b/twin": "us-east1-b", "us-east1-c/twin": "us-east1-c"}

    assert module.apply(fleet=fleet, wait_for="app/zone")["values"] == twins
    assert module.changes() == {}

    assert (
        module.changes(fleet=fleet | {"min_size": 3})["module.request[0].data.http.wait"] == "read"
    )
    with waiting_apply(module):
        member("third", "us-east1-d")
    assert module.outputs()["values"] == twins | {"third": "us-east1-d"}


def test_a_fleet_that_falls_short_stops_the_apply_and_can_be_destroyed(module, boot, refusal):
    boot()
    question = {"fleet": {"project": PROJECT, "labels": LABELS, "min_size": 1}, "wait_for": "key"}
    assert "408" in refusal(module, "apply", "-auto-approve", timeout=1, **question)
    module.destroy()


def test_a_fleet_must_be_whole_once_and_may_then_lose_a_member(module, boot, cloud, refusal):
    fleet = {"project": PROJECT, "labels": LABELS, "min_size": 2}
    spot = boot("spot", attributes={STATUS: "ready"})
    for _ in range(2):  # a failed apply doesn't let the next one through
        assert "408" in refusal(
            module, "apply", "-auto-approve", timeout=1, fleet=fleet, wait_for="ready"
        )
    boot("steady", attributes={STATUS: "ready"})
    assert list(module.apply(timeout=60)["values"]) == ["spot", "steady"]
    cloud.stop(spot)
    assert list(module.apply()["values"]) == ["steady"]


def test_a_saved_plan_applies_after_its_id_token_has_expired(
    workspace, start_broker, boot, cloud, tmp_path
):
    caller = {"email": "ci@example.com", "scope": "read"}
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    certs = f"{cloud.url}/oauth2/v1/certs"
    start_broker(port=port, google={"audience": url, "callers": [caller], "certs_url": certs})

    def issue(**claims):
        token = cloud.id_token(aud=url, email=caller["email"], email_verified=True, **claims)
        (tmp_path / url.rpartition(":")[2]).write_text(token)

    issue(iat=1, exp=3601)  # what a token that was fetched at the plan has become by the apply
    vm = by_name(boot(attributes={STATUS: "ready"}))
    terraform = workspace(main=WITH_ID_TOKEN, url=url, vm=vm, tokens=str(tmp_path))
    terraform.plan()
    issue()
    terraform.run("apply", "plan.bin")
    assert terraform.outputs() == {"value": "ready"}
    assert terraform.changes() == {}


def test_a_failed_vm_stops_the_run_though_nothing_uses_the_outputs(
    workspace, broker, boot, refusal
):
    good = boot("good", attributes={STATUS: "ready"})
    bad = boot("bad", attributes={STATUS: "failed: no disk"})
    terraform = workspace(main=NO_CONSUMER, url=broker.url, token=broker.token)
    terraform.apply(vm=by_name(good))

    for command in (["apply", "-auto-approve"], ["plan"]):
        assert "no disk" in refusal(terraform, *command, vm=by_name(bad))


def test_a_failed_vm_stops_the_plan_with_its_words_but_none_of_its_escapes(module, boot, refusal):
    vm = boot(attributes={STATUS: "failed: disk\x1b[2J\x9b2J\u202e full"})
    error = refusal(module, "plan", instance=by_name(vm), wait_for="ready")
    assert re.search("The broker answered 424: .*disk.* full", error)
    assert error.isprintable()


def test_once_until_has_passed_a_silent_vm_holds_up_no_plan(module, boot, refusal):
    question = {"instance": by_name(boot()), "wait_for": "ready", "timeout": 3600}
    assert "408" in refusal(module, "plan", until=datetime.now(UTC).isoformat(), **question)


def test_a_wrong_token_or_address_is_explained_and_stray_blanks_are_not_wrong(
    module, broker, cloud, boot, refusal
):
    module.variables |= {"instance": by_name(boot(attributes={"a/b": "c"})), "wait_for": "a/b"}

    error = refusal(module, "plan", token="not-the-token")
    assert "The broker answered 401" in error
    assert "not-the-token" not in error
    assert "Check the module's url" in refusal(module, "plan", url=f"{cloud.url}/compute")
    assert module.apply(url=f" {broker.url}/\r\n", token=f"{broker.token}\r\n")["value"] == "c"


@pytest.mark.parametrize(
    ("variables", "fix"),
    [
        ({"url": "broker:8080"}, "https://HOST"),
        ({"url": "http://me:secret@127.0.0.1:9"}, "without a password"),
        ({"token": " "}, "broker token create"),
        ({"wait_for": "my-namespace"}, "with its slash"),
        ({"equals": "x"}, "Only a wait for NAMESPACE/KEY"),
        ({"instance": None}, "either `instance` or `fleet`"),
        ({"fleet": {"project": "p", "min_size": 1}}, "either `instance` or `fleet`"),
        ({"instance": None, "fleet": {"project": "p", "min_size": 0}}, "1 or more"),
        ({"timeout": 3601}, "0 to 3600"),
        ({"until": "tomorrow"}, "2027-01-02T10:00:00Z"),
        ({"retries": -1}, "0 or more"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_the_fix(workspace, refusal, broker_down, variables, fix):
    instance = {"project": "p", "zone": "z", "name": "n"}
    good = {"url": broker_down, "token": "t", "wait_for": "key", "instance": instance}
    assert fix in refusal(workspace("modules/wait"), "plan", **good | variables)


def test_an_authoritys_certificate_is_read_as_windows_saves_it(
    workspace, start_broker, boot, tmp_path
):
    cert, key = tmp_path / "broker.crt", tmp_path / "broker.key"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=b -addext subjectAltName=IP:127.0.0.1"
    command = [tool("openssl"), *request.split(), "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    broker = start_broker(tls_cert=cert, tls_key=key)
    url = broker.url.replace("http:", "https:")
    module = workspace("modules/wait", url=url, token=broker.token, wait_for="a/b")

    saved = "\ufeff" + cert.read_text().replace("\n", " \r\n")
    vm = by_name(boot(attributes={"a/b": "c"}))
    assert module.apply(instance=vm, ca_cert_pem=saved)["value"] == "c"
