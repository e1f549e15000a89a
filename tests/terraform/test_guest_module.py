"""The guest module's metadata, tried on an emulated VM."""

import random
import subprocess
from contextlib import ExitStack

import pytest

from tests.support.container import run_container
from tests.support.guest import SCRIPT, Guest
from tests.support.tools import tool

ODD_PIECES = [
    *"'\"\\`$%#&;|<>*?!{}[]:, \t\r\n\x1b\x7f\x85\u2028\ufeffé😀",
    *["${HOME}", "$(touch escaped)", "%h", "'; touch escaped; '", "\nruncmd: [reboot]\n", "---"],
]


def odd_texts(count):
    dice = random.Random(4)
    mixed = ("".join(dice.choices(ODD_PIECES, k=dice.randint(2, 9))) for _ in range(count))
    return ["", *ODD_PIECES, *mixed]


@pytest.fixture
def module(workspace):
    return workspace("modules/guest")


@pytest.fixture
def guest_with(cloud):
    with ExitStack() as stack:

        def guest_with(metadata):
            vm = cloud.create("acme-lab", "us-east1-b", "web-1", metadata=metadata)
            guest = stack.enter_context(Guest(vm))
            guest.stand_in("sleep", ":")
            return guest

        yield guest_with


def test_by_default_a_vm_gets_the_label_the_script_and_the_demand_for_proof(module):
    metadata = {"enable-guest-attributes": "TRUE", "startup-script": SCRIPT.read_text()}
    assert module.apply(proof=False)["metadata"] == metadata
    assert module.apply(proof=None) == {
        "labels": {"salt": "minion"},
        "metadata": metadata | {"bootstrap-proof": "serial"},
    }


def test_the_settings_the_script_and_its_values_reach_the_vm_unaltered(module, cloud, guest_with):
    script = "#!/bin/bash\nenv -0 >seen; exit\n${array[$i]} %{ if } $${x} \\n\r\n"
    texts = {f"ODD_{index}": text for index, text in enumerate(odd_texts(5))}
    finger = bytes(32).hex(":")
    metadata = module.apply(
        startup_script=script,
        environment=texts | {"LIST": ["a b", 2], "NONE": [], "NUMBER": 4, "BOOL": True},
        salt={
            "masters": ["a", "b"],
            "master_finger": finger,
            "minion_id": "{name}",
            "highstate": True,
        },
        metadata={"enable-oslogin": "TRUE"},
    )["metadata"]
    guest = guest_with(metadata)

    guest.boot()

    assert (metadata["bootstrap-script"], metadata["enable-oslogin"]) == (script, "TRUE")
    seen = (guest.root / "seen").read_bytes().decode().split("\0")[:-1]
    expected = texts | {"LIST": "a b\n2", "NONE": "", "NUMBER": "4", "BOOL": "true"}
    assert {f"{name}={value}" for name, value in expected.items()} <= set(seen)
    assert guest.config.items() >= {"id": "web-1", "master_finger": finger}.items()
    assert guest.config["master"] == ["a", "b"]
    highstate = guest.salt / "minion.d/zz-bootstrap-highstate.conf"
    assert highstate.read_text() == "startup_states: highstate\n"


def test_no_value_breaks_out_of_the_cloud_init_file_or_the_docker_line(module, guest_with):
    texts = odd_texts(200)
    environment = {f"V{index:03}": text for index, text in enumerate(texts)}
    container = {"image": "app:1", "command": texts[::-1], "args": texts}
    container |= {"environment": environment, "ports": ["80:80"], "volumes": ["/a b:/c"]}
    metadata = module.apply(container=container)["metadata"]
    guest = guest_with(metadata)

    assert run_container(guest, metadata["user-data"]) == [
        *["run", "--rm", "--name=bootstrap-container"],
        *(f"--env={name}={text}" for name, text in environment.items()),
        *["--publish=80:80", "--volume=/a b:/c", f"--entrypoint={texts[-1]}", "app:1"],
        *texts[-2::-1],
        *texts,
    ]
    assert not (guest.root / "escaped").exists()
    assert "gce-container-declaration" not in metadata


def test_cloud_init_and_systemd_accept_the_files(module, guest_with):
    user_data = module.apply(container={"image": "app:1"})["metadata"]["user-data"]
    guest = guest_with({})
    assert run_container(guest, user_data)[-1] == "app:1"

    unit = guest.root / "etc/systemd/system/bootstrap-container.service"
    # systemd's own signals reach only Docker's client, and can leave the container running.
    assert "ExecStop=-/usr/bin/docker stop bootstrap-container\n" in unit.read_text()
    for command in (
        [tool("cloud-init"), "schema", "--config-file", guest.write("user-data", user_data)],
        [tool("systemd-analyze"), "verify", "--recursive-errors=no", unit],
    ):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def test_a_minions_container_starts_after_the_key_and_signs_in_to_its_registry(module, guest_with):
    container = {"image": "registry.example/acme/minion:1", "google_registry": True}
    metadata = module.apply(container=container, salt={"masters": ["salt"]})["metadata"]
    guest = guest_with(metadata)
    guest.write("etc/os-release", "ID=cos\n")
    guest.stand_in("docker-credential-gcr", 'echo "$*" >>credentials.log')

    assert run_container(guest, metadata["user-data"]) is None
    guest.boot("--rotate")
    assert run_container(guest, metadata["user-data"])[-1] == container["image"]
    assert guest.log("credentials") == ["configure-docker --registries=registry.example"]


@pytest.mark.parametrize(
    ("script", "warned"),
    [
        ("#!/bin/bash\r\ntrue\r\n", True),
        ("\ufefftrue\r\n", True),
        ("\ufeff#!/usr/bin/python3\r\n", False),
        ("\nprintf '\r\n'\n", False),
    ],
)
def test_a_shell_script_saved_with_crlf_is_warned_of_at_the_plan(module, script, warned):
    assert ("Warning" in module.run("plan", startup_script=script).stdout) == warned


@pytest.mark.parametrize(
    ("variables", "fix"),
    [
        ({"labels": {"Salt": "minion"}}, "lower-case"),
        ({"metadata": {"startup-script": "true"}}, "module's own variables"),
        ({"metadata": {"user-data": ""}, "container": {"image": "a"}}, "module's own variables"),
        ({"salt": {"masters": []}}, "at least one master"),
        ({"salt": {"masters": ["a"], "master_finger": "ab:cd"}}, "32 pairs"),
        ({"salt": {"masters": ["a"], "minion_id": "{host}"}}, "{instance_id}"),
        ({"salt": {"masters": ["a"], "key_attribute": "key"}}, "NAMESPACE/KEY"),
        ({"startup_script": "é" * (128 * 1024) + "x"}, "256 KiB"),
        ({"environment": {"my-name": "x"}}, "variable names"),
        ({"environment": {"A": ["two\nlines"]}}, "span lines"),
        ({"environment": {"A": {"a": "map"}}}, "jsonencode()"),
        ({"environment": {"A": None}}, "jsonencode()"),
        ({"container": {"image": "--privileged"}}, "HOST/PATH/NAME:TAG"),
        ({"container": {"image": "a", "environment": {"A=B": "c"}}}, "variables are named"),
        ({"container": {"image": "a", "args": ["\0"]}}, "NUL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_the_fix(module, refusal, variables, fix):
    assert fix in refusal(module, "plan", **variables)


def test_a_script_of_the_largest_size_is_taken(module):
    script = "é" * (128 * 1024)
    assert module.apply(startup_script=script)["metadata"]["bootstrap-script"] == script
