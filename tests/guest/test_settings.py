"""The bootstrap-* metadata keys, as people really write them."""

import re
import subprocess
from pathlib import Path

import pytest

from broker.config import Source
from tests.support.broker import COMMAND
from tests.support.guest import SCRIPT, Guest, in_both_shells
from tests.support.tools import tool

PROJECT = Path(__file__).parents[2]
PAGE = (PROJECT / "docs/guest-script.md").read_text()


def test_shellcheck_finds_nothing():
    scripts = [SCRIPT, PROJECT / "scripts/offline", PROJECT / ".ci/run"]
    done = subprocess.run([tool("shellcheck"), *scripts], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_the_package_ships_the_modules_script():
    assert (PROJECT / "broker/salt/guest.sh").read_bytes() == SCRIPT.read_bytes()


@pytest.mark.parametrize(
    ("project", "template", "expected"),
    [
        ("example.com:lab", "", "{vm.name}.us-east1-b.c.lab.example.com.internal"),
        ("acme-prod", "{name}-{instance_id}.{name}", "{vm.name}-{vm.instance_id}.{vm.name}"),
        ("acme-prod", "{instance_id}", "{vm.instance_id}"),  # text to YAML, not a number
    ],
)
@in_both_shells
def test_the_minion_id_follows_the_template(new_guest, project, template, expected):
    guest = new_guest(project, salt_master="salt", minion_id=template)
    guest.boot()
    assert guest.config["id"] == expected.format(vm=guest.vm)


@pytest.mark.parametrize("hostname", [None, "Web.example.com", "db.z.c.other.internal", "a&/b.com"])
@in_both_shells
def test_a_hostname_gives_the_id_that_the_broker_expects(new_guest, hostname):
    guest = new_guest(vm={"hostname": hostname}, salt_master="salt", minion_id="{hostname}")
    guest.boot()
    vm, source = guest.vm, Source(project="acme-prod", labels={"a": "b"}, minion_id="{hostname}")
    assert guest.config["id"] == source.name_minion(vm.zone, vm.name, vm.instance_id, hostname)


@in_both_shells
def test_a_byte_order_mark_crlf_and_blanks_change_nothing(cloud, new_guest):
    finger = bytes(range(160, 192)).hex(":")
    clean = {
        "salt_master": "salt1.internal, 10.0.0.2\r\n[fd00::1]:4506,",
        "salt_master_finger": finger.upper(),
        "minion_id": "{name}",
        "key_attribute": "acme/key",
    }
    guest = new_guest(**{key: f"\ufeff \r\n\t{value} \r\n\r\n" for key, value in clean.items()})

    guest.boot()

    assert guest.config["master"] == ["salt1.internal", "10.0.0.2", "[fd00::1]:4506"]
    assert (guest.config["master_finger"], guest.config["id"]) == (finger, guest.vm.name)
    assert cloud.attributes(guest.vm)["acme/key"] == guest.public_key


def test_the_instance_overrides_the_project(cloud, new_guest):
    shared = {"salt-master": "salt", "minion-id": "shared", "env-A": "project", "env-B": "project"}
    cloud.set_project_metadata("acme-test", {f"bootstrap-{k}": v for k, v in shared.items()})
    guest = new_guest("acme-test", minion_id="own", env_B="instance", script="echo $A $B")

    assert guest.boot().stdout == "project instance\n"
    assert (guest.config["master"], guest.config["id"]) == ("salt", "own")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("salt_master", "salt'\nuser: root"),
        ("salt_master_finger", "ab:cd"),
        ("salt_highstate", "yes please"),
        ("key_attribute", "../../id"),
        ("minion_id", "{host}"),
        ("minion_id", "web\nweb"),
        ("minion_id", "$(echo web)"),
    ],
)
def test_a_wrong_setting_is_named_and_changes_nothing(new_guest, failure, key, value):
    guest = new_guest(**{"salt_master": "salt", key: value})
    assert f"bootstrap-{key.replace('_', '-')}" in failure(guest)
    assert not guest.salt.exists()


def test_an_unknown_option_is_refused(cloud, new_guest):
    guest = new_guest(salt_master="salt")
    done = guest.boot("--rotat", check=False)
    assert (done.returncode, cloud.attributes(guest.vm)) == (2, {})
    assert "--rotate" in done.stderr


def test_the_documented_rotation_command_works(cloud, new_guest):
    guest = new_guest(salt_master="salt")
    cloud.set_metadata(guest.vm, {"startup-script": SCRIPT.read_text()})
    guest.boot()
    old = guest.public_key
    (command,) = re.findall(r"```sh\n(curl .*?)```", PAGE, re.DOTALL)

    assert guest.run("sh", "-c", command).returncode == 0
    assert cloud.attributes(guest.vm)["salt/minion-pub"] == guest.public_key != old


@pytest.mark.slow
def test_the_documented_gcloud_commands_make_a_vm_that_boots(cloud, tmp_path):
    (commands,) = re.findall(r"```sh\n(broker .*?)```", PAGE, re.DOTALL)
    (tmp_path / "install.sh").write_text("echo installed")
    environment = {
        "PATH": f"{Path(COMMAND).parent}:{tool('gcloud').parent}:/usr/bin:/bin",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE": f"{cloud.url}/compute/v1/",
        "CLOUDSDK_AUTH_ACCESS_TOKEN": "emulated",
        "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
        "CLOUDSDK_COMPUTE_ZONE": "us-east1-b",
        "CLOUDSDK_CONFIG": str(tmp_path),
        "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
        "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
        "CLOUDSDK_CORE_PROJECT": "acme-prod",
        **dict.fromkeys(
            ["GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"], "127.0.0.1:9"
        ),
    }

    subprocess.run(["sh", "-ec", commands], env=environment, cwd=tmp_path, check=True)

    (vm,) = cloud.instances("acme-prod")
    with Guest(vm) as guest:
        script = guest.write("startup-script", cloud.metadata(vm)["startup-script"])
        assert guest.boot(script=script).stdout == "installed\n"
        assert cloud.attributes(vm)["salt/minion-pub"] == guest.public_key
