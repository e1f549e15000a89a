"""The manual's examples run as they are printed."""

import re
import subprocess
from pathlib import Path

from broker.emulator import SWITCHES, Control, Emulator
from tests.support.terraform import emulator_environment

MANUAL = (Path(__file__).parents[2] / "docs" / "emulator.md").read_text()
URL = "http://127.0.0.1:9000"


def example(containing):
    [block] = (b for b in re.findall(r"```\w+\n(.*?)```", MANUAL, re.S) if containing in b)
    return block


def test_the_python_example_prints_the_value(capsys):
    exec(example("import Control"), {})
    assert capsys.readouterr().out == "Hello world\n"


def test_the_curl_example_creates_a_vm():
    with Emulator() as emulator, Control(emulator.url) as cloud:
        subprocess.run(["sh", "-c", example("curl").replace(URL, emulator.url)], check=True)
        assert [vm.name for vm in cloud.instances()] == ["web-1"]


def test_the_terraform_recipe_is_the_one_that_the_tests_use():
    assert dict(re.findall(r"(\w+)=(\S+)", example("HTTPS_PROXY"))) == emulator_environment(URL)


def test_every_switch_is_listed_with_its_values():
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \|", MANUAL.partition("## Switches")[2], re.M)
    assert rows
    assert dict(rows) == {
        name: ", ".join(f"`{value}`" for value in values) for name, values in SWITCHES.items()
    }
