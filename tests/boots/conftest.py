"""Real boots need root, so `make test` leaves this folder out. `make test-boots` runs it."""

import shutil
from contextlib import ExitStack

import pytest

from tests.salt.sites import Site, id_of
from tests.support.guest import SCRIPT
from tests.support.machine import Machine, isolate
from tests.support.salt import eventually
from tests.support.tools import SALT_VERSIONS


@pytest.fixture(scope="session", autouse=True)
def _isolated():
    isolate()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site")) as site:
        yield site


@pytest.fixture(scope="module", params=SALT_VERSIONS)
def master(request, site, tmp_path_factory):
    """Its `files` folder is what salt:// serves, and holds the guest script."""
    files = tmp_path_factory.mktemp("files")
    shutil.copy(SCRIPT, files)
    settings = {"file_roots": {"base": [str(files)]}}
    with site.master(request.param, {"rotate_seconds": 1}, **settings) as master:
        master.files = files
        yield master.start()


@pytest.fixture
def joins(master):
    """Waits until a machine's minion answers, with the script's status at `ready`."""

    def joins(machine, minion_id=None):
        assert machine.status == "ready"
        eventually(lambda: master.pings(minion_id or id_of(machine.vm)))

    return joins


@pytest.fixture
def new_machine(site, master):
    """A VM that is set up as the manual says, with Salt in its image. It is still off.

    `script="..."` sets bootstrap-script, and None leaves a key out. `vm` adds to the emulator's
    spec, and `machine` holds options of `Machine`.
    """
    with ExitStack() as stack:

        def new_machine(vm=None, machine=None, **settings):
            metadata = site.metadata_for(master)
            metadata |= {"startup-script": SCRIPT.read_text(), "bootstrap-proof": "serial"}
            metadata |= {f"bootstrap-{k.replace('_', '-')}": v for k, v in settings.items()}
            given = {key: value for key, value in metadata.items() if value is not None}
            made = site.vm(metadata=given, **vm or {})
            return stack.enter_context(Machine(site.cloud, made, master, **machine or {}))

        yield new_machine
