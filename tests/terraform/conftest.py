import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.terraform import Terraform

SOURCES = Path(__file__).parents[2] / "terraform"


@pytest.fixture(params=["terraform", pytest.param("tofu", marks=pytest.mark.slow)])
def program(request):
    return request.param


@pytest.fixture
def workspace(tmp_path, cloud, program):
    """A folder of a copy of terraform/, initialised. With `main`, a new one beside `modules`."""

    def workspace(folder="root", main=None, environment=None, **variables):
        copy = tmp_path / "terraform"
        shutil.copytree(SOURCES, copy, ignore=shutil.ignore_patterns(".*", "*.tfstate*"))
        terraform = Terraform(copy / folder, cloud.url, program, environment)
        terraform.variables |= variables
        if main:
            terraform.folder.mkdir()
            terraform.write(main)
        return terraform.init()

    return workspace


@pytest.fixture
def refusal():
    """Run a command that must fail, and give its error with Terraform's line wrapping undone."""

    def refusal(terraform, *arguments, **variables):
        done = terraform.run(*arguments, check=False, **variables)
        assert done.returncode == 1, done.stdout
        return " ".join(done.stderr.split())

    return refusal


@pytest.fixture
def waiting_apply():
    """The block runs while an apply is held in its wait. Afterwards the apply must succeed."""

    @contextmanager
    def waiting_apply(terraform, *arguments, **variables):
        with terraform.start("apply", "-auto-approve", *arguments, **variables) as process:
            assert any(": Reading..." in line for line in process.stdout), process.stderr.read()
            yield
            _, errors = process.communicate()
            assert (process.returncode, errors) == (0, "")

    return waiting_apply
